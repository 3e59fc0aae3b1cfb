"""The main job: Qwen3.5 on two stage processes, over QUIC, with drafts from its MTP head, through HTTP."""

from typing import Any

from answers import TOP, difference, rescore, streamed_scores
from job import Job
from processes import eventually
from publish import checkpoint_folder
from server import Server, serving, sharing
from streams import streaming

QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers.",
    "What does a relay runner hand on?",
    "Explain pipeline parallelism in a sentence.",
    "Count to ten.",
]
HEARTBEAT_LIMIT_S = 10


def chat(job: Job, server: Server, name: str, questions: list[str]) -> None:
    """Streams the chats at once. Drafts must change nothing, so scoring each answer as a prompt gives the same bits."""
    chats = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    options = {"max_tokens": 2 * job.size.answer, "logprobs": True, "top_logprobs": TOP}
    with streaming(server, [chat | options for chat in chats], "/v1/chat/completions") as streams:
        streams.read_until(lambda _: False)
    totals: dict[str, Any] = {"chats": len(chats), "tokens": 0, "accepted_drafts": 0, "rejected_drafts": 0}
    for messages, stream in zip(chats, streams.each, strict=True):
        events = stream.events()
        answer, drafts = streamed_scores(events), events[-1][1]["usage"]["completion_tokens_details"]
        totals["tokens"] += len(answer)
        totals["accepted_drafts"] += drafts["accepted_prediction_tokens"]
        totals["rejected_drafts"] += drafts["rejected_prediction_tokens"]
        job.record.check(len(answer) == options["max_tokens"], f"{name}: an answer has {len(answer)} tokens")
        is_greedy = all(row.logprob == max(row.top.values()) for row in answer)
        job.record.check(is_greedy, f"{name}: a token is not the likeliest")
        differs = difference(answer, rescore(server, server.post("/tokenize", messages)["tokens"], answer))
        job.record.check(differs is None, f"{name}: an answer differs from its score as a prompt: {differs}")
    job.record.put(name, totals)
    job.record.check(totals["accepted_drafts"] > 0, f"{name}: no draft was accepted")
    job.record.check(totals["rejected_drafts"] > 0, f"{name}: no draft was rejected")


def run(job: Job) -> None:
    record, half = job.record, job.size.checkpoints["hybrid"].layers // 2
    flags = sharing(job, sequences=8)
    flags |= {"--speculate": "mtp", "--stages": 2, "--split": f"{half},{half}"}
    with serving(job, "Qwen3.5 on two stages", checkpoint_folder(job, "hybrid"), flags) as server:
        stages = server.stages()
        record.put("load_seconds", server.load_seconds)
        record.put("stages", [{"device": stage["device"], "layers": stage["layers"]} for stage in stages])
        record.check(len({stage["pid"] for stage in stages}) == 2, "there are not two stage processes")
        is_placed = all(stage["device"].startswith(job.settings.device) for stage in stages)
        record.check(is_placed, f"a stage is not on {job.settings.device}")

        chat(job, server, "alone", QUESTIONS[:1])
        chat(job, server, "together", QUESTIONS[1:])

        record.put("link_crossings", int(server.metric("link_transit_seconds_count")))
        record.check(server.metric("failovers_total") == 0, "a stage was lost")
        if job.settings.is_gpu:
            is_reused = eventually(lambda: server.metric("stage_graph_reuses_total"), HEARTBEAT_LIMIT_S)
            record.check(is_reused, "no CUDA graph was reused")
            record.put("graph_reuses", int(server.metric("stage_graph_reuses_total")))
