"""The gRPC port, through SMG's own message definitions and through the gateway itself."""

import hashlib
import io
import socket
import sys
import unittest
import zipfile

import grpc
import openai
from servers import KEY, MODEL, QUESTION, WITH_TOOLS, Process, Server, eventually, serve, smollm2, thinker
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import mlx_engine_pb2 as pb
from smg_grpc_proto.generated.mlx_engine_pb2_grpc import MlxEngineStub

SIGNED = {"metadata": [("authorization", f"Bearer {KEY}")]}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def generate(stub: MlxEngineStub, tokens: list[int], stream: bool, **settings):
    prompt, settings = pb.TokenizedInput(input_ids=tokens), pb.SamplingParams(**settings)
    request = pb.GenerateRequest(request_id="r", tokenized=prompt, sampling_params=settings, stream=stream)
    return stub.Generate(request, **SIGNED)


class Engine(unittest.TestCase):
    def stub(self, server: Server) -> MlxEngineStub:
        return MlxEngineStub(self.enterContext(grpc.insecure_channel(server.grpc)))

    def test_generate_gives_the_answer_of_http_whole_and_streamed(self):
        stub, tokens = self.stub(smollm2()), smollm2().call("/tokenize", {"messages": QUESTION})["tokens"]
        settings = {"temperature": 0.5, "seed": 3, "frequency_penalty": 0.5, "logprobs": 2, "max_tokens": 99}
        settings["stop_token_ids"] = [stop] = smollm2().call("/tokenize", {"prompt": "."})["tokens"]
        choice = smollm2().call("/v1/completions", {"prompt": tokens, **settings})["choices"][0]
        [whole] = (reply.complete for reply in generate(stub, tokens, False, **settings))
        self.assertEqual(list(whole.output_logprobs.token_logprobs), choice["logprobs"]["token_logprobs"])
        ids = list(whole.output_ids)
        self.assertEqual((whole.finish_reason, whole.matched_stop_token_id, ids[-1]), ("stop", stop, stop))

        *chunks, last = generate(stub, tokens, True, **settings)
        self.assertEqual([token for it in chunks for token in it.chunk.token_ids], ids)
        tops = [top for it in chunks for top in it.chunk.output_logprobs.top_logprobs]
        self.assertEqual((tops, len(tops[0].values)), (list(whole.output_logprobs.top_logprobs), 2))
        self.assertEqual([it.chunk.completion_tokens for it in chunks], list(range(1, len(tops) + 1)))
        self.assertEqual((list(last.complete.output_ids), last.complete.prompt_tokens), ([], len(tokens)))

    def test_a_dropped_stream_and_an_abort_each_end_the_work(self):
        stub = self.stub(thinker())

        def active() -> int:
            return stub.GetServerInfo(pb.GetServerInfoRequest(), **SIGNED).active_requests

        def wait_for(count: int) -> None:
            # The stages' counts come with heartbeats, so alone they might still show an earlier request.
            eventually(f"{count} running", lambda: active() == count and min(thinker().sequences(), 1) == count)

        wait_for(0)
        dropped = generate(stub, [5], True, ignore_eos=True)
        wait_for(1)
        dropped.cancel()
        wait_for(0)

        aborted = generate(stub, [5], False, ignore_eos=True)
        wait_for(1)
        stub.Abort(pb.AbortRequest(request_ids=["r"]), metadata=[("x-api-key", "other")])
        self.assertEqual(active(), 1)
        stub.Abort(pb.AbortRequest(request_ids=["r"]), **SIGNED)
        self.assertEqual([reply.complete.finish_reason for reply in aborted], ["abort"])
        wait_for(0)

    def test_reports_and_refusals(self):
        stub = self.stub(smollm2())
        self.assertTrue(stub.HealthCheck(pb.HealthCheckRequest()).healthy)
        info = stub.GetModelInfo(pb.GetModelInfoRequest(), **SIGNED)
        self.assertEqual((info.served_model_name, info.vocab_size, list(info.eos_token_ids)), (MODEL, 49152, [2]))
        chunks = list(stub.GetTokenizer(common_pb2.GetTokenizerRequest(), **SIGNED))
        data = b"".join(chunk.data for chunk in chunks)
        self.assertEqual([it.sha256 for it in chunks], [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()])
        self.assertIn(b"You can call these tools", zipfile.ZipFile(io.BytesIO(data)).read("chat_template.jinja"))
        for call, code in [
            (lambda: stub.GetModelInfo(pb.GetModelInfoRequest()), grpc.StatusCode.UNAUTHENTICATED),
            (lambda: list(stub.Generate(pb.GenerateRequest(text="Hi"))), grpc.StatusCode.UNAUTHENTICATED),
            (lambda: list(generate(stub, [49152], True)), grpc.StatusCode.INVALID_ARGUMENT),
        ]:
            with self.assertRaises(grpc.RpcError) as caught:
                call()
            self.assertEqual(caught.exception.code(), code)

    def test_the_gateway_serves_chat(self):
        server, port = serve("HuggingFaceTB/SmolLM2-135M-Instruct", *WITH_TOOLS), free_port()
        flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        gateway = Process(
            sys.executable, "-m", "smg.cli", "launch", *flags.split(), "--worker-urls", f"grpc://{server.grpc}"
        )
        self.addCleanup(gateway.stop)
        chat = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0).chat.completions
        ask = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 30}

        def attempt():
            gateway.check()
            try:
                return chat.create(**ask)
            except openai.APIError:
                return None

        whole, direct = eventually("the gateway's first answer", attempt), server.call("/v1/chat/completions", ask)
        self.assertIn("Paris", whole.choices[0].message.content)
        self.assertEqual(whole.choices[0].message.content, direct["choices"][0]["message"]["content"])
        deltas = [chunk.choices[0].delta.content or "" for chunk in chat.create(stream=True, **ask) if chunk.choices]
        self.assertEqual("".join(deltas), whole.choices[0].message.content)
