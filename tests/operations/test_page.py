"""The live page in Chromium. Screenshots go to target/screenshots."""

import re
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import ADMIN_KEY, API_KEY, BATON, ROOT, TINY, Cluster, eventually, fetch, repeating, run
from playwright.sync_api import Browser, Page, Route, expect, sync_playwright

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        assert program, "chromium is not on PATH"
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser, cluster: Cluster) -> Iterator[Page]:
    """It must raise no error, break no security policy, and ask nothing of any other server."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    faults: list[object] = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: faults.extend([] if "Failed to load resource" in line.text else [line.text]))
    page.on("request", lambda request: faults.extend([] if request.url.startswith(cluster.url) else [request.url]))
    yield page
    page.close()
    assert faults == []


def log_in(page: Page, cluster: Cluster) -> None:
    page.goto(cluster.url)
    page.get_by_label("API key").fill(API_KEY)
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#main")).to_be_visible()


def send(page: Page, prompt: str, tokens: int) -> None:
    page.locator("#max-tokens").fill(str(tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def screenshot(page: Page, name: str) -> None:
    page.screenshot(path=ROOT / f"target/screenshots/{name}.png", full_page=True)


def assert_legible(page: Page) -> None:
    """In both themes, all text is whole, within the page's width, and has the contrast of WCAG's level AA."""
    for theme in ["dark", "light"]:
        page.emulate_media(color_scheme=theme)
        assert page.evaluate(Path(__file__).with_name("illegible.js").read_text()) == []


def assert_blamed(page: Page, cluster: Cluster, name: str, mark: str) -> None:
    expect(page.locator("#bottleneck strong")).to_have_text(f"Bottleneck: {name}")
    expect(page.locator(f"#pipeline .bottleneck{mark}")).to_be_visible()
    eventually("the same in a terminal", lambda: f"Bottleneck: {name} (" in run(BATON, "status", cluster.url))


def test_an_answer_goes_on_while_a_killed_stage_goes_and_the_pipeline_recovers(page: Page, cluster: Cluster) -> None:
    stages = [cluster.stage() for _ in range(3)]
    cluster.serve(SMOLLM2, stages, "--quantization=q8_0", "--speculate=ngram")
    log_in(page, cluster)
    expect(page.locator("#pipeline .host b")).to_have_text(stages)
    send(page, "What is the capital of France?", 16)
    expect(page.locator("#outcome")).to_contain_text("tokens in")
    expect(page.locator("#answer")).to_contain_text("Paris")
    expect(page.locator("#timeline rect.decode").first).to_be_visible()

    # Frozen first, so that the request is certainly in hand when it dies.
    cluster.stages[stages[1]].send_signal(signal.SIGSTOP)
    send(page, "What is the capital of Italy?", 16)
    cluster.stages[stages[1]].kill()
    expect(page.locator("#pipeline .host b")).to_have_text([stages[0], stages[2]])
    expect(page.locator("#spares .lost b")).to_have_text(stages[1])
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#outcome")).to_contain_text("tokens in")
    expect(page.locator("#answer")).to_contain_text("Rome")
    expect(page.locator("#events")).to_contain_text(re.compile(f"serving again.*stage {stages[1]} was lost"))
    screenshot(page, "recovered")

    # It is in sight even at the foot of the page.
    page.locator("#events").scroll_into_view_if_needed()
    cluster.processes[-1].kill()
    expect(page.locator("#state")).to_have_text("unreachable")
    expect(page.get_by_role("alert")).to_contain_text("No connection to the coordinator: the connection failed")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page).to_have_title(re.compile(r"^\(unreachable\)"))
    assert_legible(page)
    screenshot(page, "unreachable")


def test_a_fleet_is_shown_through_its_standby_and_followed_as_it_changes(page: Page, cluster: Cluster) -> None:
    stages = [cluster.stage(), cluster.stage()]
    odd = f"{MARKUP}&replica=1#"
    chat = {"model": str(TINY), "served-model-name": "chat", "aliases": "gpt", "replicas": 2}
    leader, _ = cluster.serve_fleet([chat, {"model": str(TINY), "served-model-name": odd}], stages)
    homes = [replica["stages"][0]["address"] for replica in cluster.status()["replicas"]]
    log_in(page, cluster)
    pipeline, replicas = page.locator("#pipeline .host b"), page.locator("#replicas .choice")
    expect(page.locator("#role")).to_have_text("standby linked to 1 other coordinator")
    expect(page.locator("#models .choice")).to_contain_text(["2 of 2 replicas readyalso gpt", "1 of 1 replica ready"])
    expect(replicas).to_contain_text(homes)
    expect(pipeline).to_have_text([homes[0]])

    # The keyboard's focus stays while the card's figures change, and the choice outlasts a reload.
    second = page.get_by_role("button", name="replica 1")
    second.press("Enter")
    expect(pipeline).to_have_text([homes[1]])
    expect(second).to_have_attribute("aria-pressed", "true")
    assert second.evaluate("it => it === document.activeElement")
    page.reload()
    expect(page.locator("#pipeline-title")).to_have_text("Pipeline of replica 1")

    page.get_by_role("button", name=odd).click()
    expect(pipeline).to_have_text(stages)
    send(page, "Hi", 1)
    expect(page.locator("#outcome")).to_contain_text("1 token in")
    assert 'baton_model_prompt_tokens_total{model_name="chat"} 0' in fetch(f"{cluster.url}/metrics")

    # A slowdown and a lag are found by timing, so these are made up.
    def slow_down(route: Route) -> None:
        view = route.fetch().json()
        for stage in [*view["stages"][:1], *view["replicas"][0]["stages"][:1]]:
            stage["slowdown"] = 2.46
            stage["mirror_lag_ms"] = 250
        route.fulfill(json=view)

    page.route("**/cluster/status*", slow_down)
    for place in ["#pipeline", "#replicas"]:
        expect(page.locator(f"{place} .slow")).to_have_text("2.5× slow")
    expect(page.locator("#pipeline")).to_contain_text("250 ms behind")
    for width in [320, 1280]:
        page.set_viewport_size({"width": width, "height": 900})
        expect(page.locator("#timeline rect.bubble").first).to_be_visible()
        assert_legible(page)
        screenshot(page, f"fleet-{width}")
    page.unroute_all(behavior="wait")

    run(BATON, "unload", odd, leader, f"--admin-key={ADMIN_KEY}")
    expect(page.locator("#gone")).to_contain_text(f"no model called {odd} now")
    expect(page.locator("#model")).to_have_text("chat")
    expect(page.locator("#models-box")).to_be_hidden()
    expect(page.locator("img")).to_have_count(0)

    cluster.coordinators[leader].terminate()
    expect(page.locator("#role")).to_have_text("in charge linked to no other coordinator")
    expect(replicas.locator("> .row .pill")).to_have_text(["ready", "ready"])
    cluster.stages[stages[1]].kill()
    expect(replicas.locator(".reason")).to_have_count(1)
    replicas.filter(has_text="not ready").get_by_role("button").click()
    expect(page.locator("#pipeline")).to_have_text("This replica has no stages now.")
    expect(page.locator("#state")).to_have_text("ready")
    assert_legible(page)
    screenshot(page, "replica-down")


def test_a_delayed_link_is_named(page: Page, cluster: Cluster) -> None:
    stages = [cluster.stage(), cluster.delayed(cluster.stage(), 40), cluster.stage()]
    head = f"--mtp-head={TINY / 'mtp.safetensors'}"
    cluster.serve(TINY, stages, "--speculate=mtp", "--num-speculative-tokens=20", head)
    log_in(page, cluster)
    with repeating(lambda: cluster.complete(40)):
        assert_blamed(page, cluster, f"link {stages[0]} → {stages[1]}", f'[title="{stages[0]} → {stages[1]}"]')
        # The random head's long drafts fail early, so the windows behind the first are void.
        expect(page.locator("#timeline rect.void").first).to_be_visible()
        screenshot(page, "delayed-link")
        eventually("the delay", lambda: (cluster.status()["links"][1]["transit_ms"] or 0) > 35)
    report = run(BATON, "doctor", "--coordinator", cluster.url)
    assert float(re.findall(r"round trip ([\d.]+) ms", report.split("\nLink ")[1])[0]) >= 80, report


def test_a_stage_that_computes_slowly_is_named(page: Page, cluster: Cluster) -> None:
    stages = [cluster.stage(), cluster.stage(BATON_CPU_ISA="portable"), cluster.stage()]
    cluster.serve(SMOLLM2, stages, "--split=12,12,6", "--max-num-batched-tokens=4")
    log_in(page, cluster)
    send(page, "Why is the sky blue?", 128)
    assert_blamed(page, cluster, f"stage {stages[1]}", f'[data-address="{stages[1]}"]')
    screenshot(page, "slow-stage")


def test_a_stage_that_keeps_being_paused_is_named_and_not_its_link(page: Page, cluster: Cluster) -> None:
    stages = [cluster.stage() for _ in range(3)]
    cluster.serve(TINY, stages)
    log_in(page, cluster)

    def throttle() -> None:
        for name, seconds in [(signal.SIGSTOP, 0.11), (signal.SIGCONT, 0.02)]:
            cluster.stages[stages[2]].send_signal(name)
            time.sleep(seconds)

    with repeating(cluster.complete), repeating(throttle):
        assert_blamed(page, cluster, f"stage {stages[2]}", f'[data-address="{stages[2]}"]')
        expect(page.locator("#bottleneck")).to_contain_text("being paused")


def test_a_pause_is_still_blamed_on_its_stage_after_it_has_passed(page: Page, cluster: Cluster) -> None:
    stages = [cluster.stage() for _ in range(2)]
    cluster.serve(TINY, stages, "--speculate=off")
    cluster.stages[stages[1]].send_signal(signal.SIGSTOP)
    threading.Timer(2.5, cluster.stages[stages[1]].send_signal, [signal.SIGCONT]).start()
    cluster.complete(1)
    log_in(page, cluster)
    expect(page.locator("#bottleneck")).to_contain_text(re.compile(r"1\d s ago"))
    assert page.locator("#bottleneck strong").text_content() == f"Bottleneck: stage {stages[1]}"


def test_the_page_needs_the_key_and_keeps_names_and_answers_as_text(page: Page, cluster: Cluster) -> None:
    # With a space in it, the name is refused without a look-up.
    cluster.serve(TINY, [cluster.stage(), f"{MARKUP}:7000"], f"--served-model-name={MARKUP}", wait=False)
    assert MARKUP not in page.request.get(cluster.url).text()
    page.goto(cluster.url)
    page.get_by_label("API key").fill("wrong")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("refused")
    expect(page.get_by_label("API key")).to_have_attribute("aria-invalid", "true")
    assert_legible(page)
    screenshot(page, "refused")
    log_in(page, cluster)
    for place in ["#model", "#spares", "#notice", "#events"]:
        expect(page.locator(place)).to_contain_text(MARKUP)
    send(page, "Hi", 4)
    expect(page.locator("#outcome.failed")).to_contain_text(MARKUP)

    # No model can be relied on to write markup, so this answer is made up.
    event = f'data: {{"choices": [{{"delta": {{"content": "{MARKUP}"}}}}]}}\n\n'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=event))
    send(page, "Hi", 4)
    expect(page.locator("#answer")).to_have_text(MARKUP)
    expect(page.locator("#outcome.failed")).to_contain_text("cut off")
    expect(page.locator("img")).to_have_count(0)


@contextmanager
def stalling_hub(go_on: threading.Event) -> Iterator[str]:
    """It has the tiny model, and stops halfway through the weights until it is told to go on."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            file = TINY / self.path.rsplit("/", 1)[1]
            self.body = file.read_bytes() if file.is_file() else b""
            part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
            self.send_response(206 if part else 200 if self.body else 404)
            if part:
                self.send_header("content-range", f"bytes {part[1]}-{part[2]}/{len(self.body)}")
                self.body = self.body[int(part[1]) : int(part[2]) + 1]
            for name, value in {"x-repo-commit": "c0", "etag": file.name, "content-length": len(self.body)}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self) -> None:
            self.do_HEAD()
            half = len(self.body) // 2
            self.wfile.write(self.body[:half])
            if self.path.endswith(".safetensors") and len(self.body) > 50_000:
                go_on.wait()
            self.wfile.write(self.body[half:])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            go_on.set()
            server.shutdown()


def test_a_fetch_shows_its_progress(page: Page, cluster: Cluster) -> None:
    with stalling_hub(threading.Event()) as hub:
        variables = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(cluster.folder / "hub"), "HF_HUB_OFFLINE": "0"}
        flags = ["--port=0", "--stage-timeout=5", f"--stage={cluster.stage(**variables)}"]
        cluster.url = cluster.listen("serve", "tiny/llama", *flags, BATON_API_KEY=API_KEY, **variables)
        log_in(page, cluster)
        expect(page.locator("#pipeline .host")).to_contain_text(re.compile(r"fetching, .* to go50%"))
        screenshot(page, "loading")


def test_a_local_pipelines_download_shows_its_progress(page: Page, cluster: Cluster) -> None:
    with stalling_hub(go_on := threading.Event()) as hub:
        variables = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(cluster.folder / "hub"), "HF_HUB_OFFLINE": "0"}
        cluster.url = cluster.listen("serve", "tiny/llama", "--port=0", BATON_API_KEY=API_KEY, **variables)
        log_in(page, cluster)
        expect(page.locator("#pipeline .host")).to_have_text(re.compile(r"\.safetensorsfetching, .* to go50%"))
        assert ".safetensors: fetched 50%" in run(BATON, "status", cluster.url)
        screenshot(page, "download")
        go_on.set()
        expect(page.locator("#pipeline .host .pill")).to_have_text("serving")


def test_the_page_follows_the_theme_and_fits_a_phone(page: Page, cluster: Cluster) -> None:
    cluster.serve(TINY, [cluster.stage(), cluster.stage()])
    cluster.complete()
    page.set_viewport_size({"width": 360, "height": 740})
    log_in(page, cluster)
    for part_of_a_fleet in ["#role", "#models-box", "#replicas-box"]:
        expect(page.locator(part_of_a_fleet)).to_be_hidden()

    def is_dark() -> bool:
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    screenshot(page, "narrow-dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.querySelectorAll('.host')].every(it => it.getBoundingClientRect().right <= 360)")
    page.get_by_role("button", name="Light / dark").click()
    page.reload()
    expect(page.locator("#main")).to_be_visible()
    assert not is_dark()


def test_a_window_with_no_room_for_the_charts_breaks_nothing(page: Page, cluster: Cluster) -> None:
    cluster.serve(TINY, [cluster.stage()])
    cluster.complete()
    log_in(page, cluster)
    lane = page.locator("#timeline rect.bubble")
    wide = lane.get_attribute("width")
    page.set_viewport_size({"width": 40, "height": 740})
    expect(lane).not_to_have_attribute("width", wide)
    assert float(lane.get_attribute("width")) > 0


@pytest.mark.parametrize("width", [320, 390, 1000, 1280])
def test_five_stages_and_all_their_labels_are_in_view(page: Page, cluster: Cluster, width: int) -> None:
    cluster.serve(TINY, [cluster.stage() for _ in range(5)])
    page.set_viewport_size({"width": width, "height": 800})
    log_in(page, cluster)
    with repeating(cluster.complete):
        expect(page.locator("#trip li").first).to_be_visible()
        expect(page.locator("#pipeline .host")).to_contain_text([re.compile(r"planned memory.*B of .*B")] * 5)
        assert_legible(page)
        screenshot(page, f"five-stages-{width}")


def test_stop_works_while_the_box_is_empty(page: Page, cluster: Cluster) -> None:
    cluster.serve(TINY, [cluster.stage()])
    log_in(page, cluster)
    page.route("**/v1/chat/completions", lambda _: None)
    send(page, "Hi", 4)
    page.get_by_label("Prompt").fill("")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#outcome")).to_have_text("stopped")


def test_the_box_takes_a_picture_if_the_model_does(page: Page, cluster: Cluster) -> None:
    cluster.serve(ROOT / "tests/fixtures/tasks/idefics3", [cluster.stage()])
    log_in(page, cluster)
    for content, outcome in [(b"words", "not a picture"), (page.screenshot(), "1 token in")]:
        page.get_by_label("Picture").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": content})
        send(page, "What is this?", 1)
        expect(page.locator("#outcome")).to_contain_text(outcome)
    assert 'baton_request_features_total{feature="images"} 1' in fetch(f"{cluster.url}/metrics")
    page.set_viewport_size({"width": 320, "height": 900})
    assert_legible(page)


def test_errors_are_sentences(page: Page, cluster: Cluster) -> None:
    cluster.serve(TINY, [cluster.stage()])
    log_in(page, cluster)
    send(page, "word " * 3000, 4)
    expect(page.locator("#outcome.failed")).to_contain_text(re.compile(r"^[^{]*maximum context length[^{]*$"))
    page.route("**/cluster/status", lambda route: route.fulfill(body="<html>Sign in</html>"))
    expect(page.get_by_role("alert")).to_contain_text("the reply is not Baton's")
    page.goto(f"{cluster.url}/cluster")
    expect(page.locator("body")).to_have_text(re.compile(r"^401 Unauthorized: send one of[^{]*$"))
