"""The deployment files: validators check their form, and their settings are tried on real processes."""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import pytest
import yaml
from harness import (
    ADMIN_KEY,
    API_KEY,
    BATON,
    CLUSTER_KEY,
    ROOT,
    TINY,
    Cluster,
    eventually,
    fetch,
    free_port,
    repeating,
    run,
)

DEPLOY = ROOT / "ops/deploy"
TOOLS = Path(sys.executable).parent

# A command's arguments, and its variables.
Settings = tuple[list[str], dict[str, str]]


def test_the_dockerfile_passes_hadolint() -> None:
    run(TOOLS / "hadolint", DEPLOY / "Dockerfile")


def test_the_image_installs_what_the_etcd_client_is_built_with() -> None:
    """Debian's protoc only recommends the package that has its standard imports."""
    packages = json.loads(
        run(
            "cargo",
            "metadata",
            "--format-version=1",
            "--features=etcd",
            f"--manifest-path={ROOT}/Cargo.toml",
            "--filter-platform=host-tuple",
        )
    )["packages"]
    [folder] = [Path(it["manifest_path"]).parent / "proto" for it in packages if it["name"] == "etcd-client"]
    imports = {name for file in folder.rglob("*.proto") for name in re.findall(r'import "(.+)";', file.read_text())}
    needed = ["/usr/bin/protoc", *(f"/usr/include/{name}" for name in imports if not (folder / name).exists())]
    owners = {line.split(":")[0] for line in run("dpkg", "--search", *needed).splitlines()}
    installed = re.findall(r"apt-get install (.*)", (DEPLOY / "Dockerfile").read_text())[0]
    assert owners <= set(installed.split())


def test_the_compose_file_fits_its_schema_and_mounts_files_that_exist() -> None:
    run(TOOLS / "check-jsonschema", "--builtin-schema=vendor.compose-spec", DEPLOY / "compose.yaml")
    mounted = re.findall(r"- (\.\./[^:]+):", (DEPLOY / "compose.yaml").read_text())
    assert mounted and all((DEPLOY / path).is_file() for path in mounted)


def test_the_manifests_fit_the_kubernetes_schemas() -> None:
    folder = DEPLOY / "kubernetes"
    files = [folder / name for name in yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]]
    report = run(TOOLS / "kubernetes-validate", "--strict", *files)
    assert report.count("passed for resource") == sum(file.read_text().count("\nkind: ") for file in files), report


def test_systemd_has_nothing_to_say_about_the_units(tmp_path: Path) -> None:
    for unit in (DEPLOY / "systemd").glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/usr/local/bin/baton", str(BATON)))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.glob("*.service")], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def of_image() -> dict[str, str]:
    return dict(re.findall(r"(BATON_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))


def of_compose(role: str) -> Settings:
    text = re.sub(r"(?:\$\{\w+:-)+([^}]*)\}+", r"\1", (DEPLOY / "compose.yaml").read_text())
    service = yaml.safe_load(text)["services"][role.replace("coordinator", "coordinator-2")]
    files = [value for name, value in service["environment"].items() if name.endswith("_FILE")]
    assert files == [f"/run/secrets/{secret}" for secret in service["secrets"]]
    return service["command"], of_image() | {name: str(value) for name, value in service["environment"].items()}


def manifest(role: str, field: str) -> Any:
    """The spec that has this field."""
    documents = yaml.safe_load_all((DEPLOY / f"kubernetes/{role}.yaml").read_text())
    return next(it["spec"] for it in documents if field in it["spec"])


def of_kubernetes(role: str) -> Settings:
    [container] = manifest(role, "template")["template"]["spec"]["containers"]
    return container["args"], of_image() | {entry["name"]: entry.get("value", "") for entry in container["env"]}


def of_systemd(role: str) -> Settings:
    text = "".join((DEPLOY / "systemd" / name).read_text() for name in [f"baton-{role}.service", f"{role}.env"])
    text = re.sub(r"(?m)^#.*", "", text)
    return re.findall(r"ExecStart=\S+ (\w+)", text), dict(re.findall(r"(BATON_\w+)=(\S+)", text))


def test_a_pods_weight_cache_fits_its_volume() -> None:
    [volume] = re.findall(r"storage: (\d+)Gi", (DEPLOY / "kubernetes/stage.yaml").read_text())
    assert int(of_kubernetes("stage")[1]["BATON_CACHE_SIZE"].removesuffix("GiB")) < int(volume)


def test_the_coordinators_config_is_where_they_look_for_it() -> None:
    [generated] = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["configMapGenerator"]
    pod = manifest("coordinator", "template")["template"]["spec"]
    [volume] = [it["name"] for it in pod["volumes"] if it.get("configMap") == {"name": generated["name"]}]
    [folder] = [it["mountPath"] for it in pod["containers"][0]["volumeMounts"] if it["name"] == volume]
    assert [f"{folder}/{name}" for name in generated["files"]] == [of_kubernetes("coordinator")[1]["BATON_CONFIG"]]


def test_a_rollout_keeps_a_coordinator_and_lets_each_pod_drain() -> None:
    for role, command in [("stage", "stage"), ("coordinator", "serve")]:
        workload, budget = manifest(role, "template"), manifest(role, "maxUnavailable")
        pod = workload["template"]["spec"]
        [drain] = re.findall(r"--drain-timeout .*?\[default: (\d+)\]", run(BATON, command, "--help"), re.DOTALL)
        assert pod["terminationGracePeriodSeconds"] > int(drain)
        assert budget["selector"] == workload["selector"] and budget["maxUnavailable"] < workload["replicas"]
        # A file that is mounted by itself never changes.
        assert not any("subPath" in mount for mount in pod["containers"][0]["volumeMounts"])
    assert workload["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    probe = pod["containers"][0]["readinessProbe"]
    delay = int(of_kubernetes("coordinator")[1]["BATON_SHUTDOWN_DELAY"])
    assert probe["periodSeconds"] * probe["failureThreshold"] < delay


class Deployment:
    """Processes with the shipped settings, over etcd. Only hosts, devices, models and paths are changed."""

    def __init__(self, cluster: Cluster, settings: Callable[[str], Settings]) -> None:
        self.cluster, self.settings, folder = cluster, settings, cluster.folder
        self.etcd, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        urls = [f"--{kind}-client-urls={self.etcd}" for kind in ["listen", "advertise"]]
        urls += [f"--{kind}-peer-urls={peer}" for kind in ["listen", "initial-advertise"]]
        cluster.start("etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}", *urls)
        for name, key in {"cluster-key": CLUSTER_KEY, "api-key": API_KEY, "admin-key": ADMIN_KEY}.items():
            (folder / name).write_text(key + "\n")
        config = (DEPLOY / "kubernetes/baton.yaml").read_text()
        (folder / "baton.yaml").write_text(re.sub(r"- model: \S+", f"- model: {TINY}", config))
        self.manual = run(BATON, "serve", "--help") + run(BATON, "stage", "--help")
        self.manual += (ROOT / "docs/usage.md").read_text()
        self.stages = [self.start("stage") for _ in range(2)]

    def start(self, role: str, **more: str) -> subprocess.Popen[bytes]:
        here = {"ETCD": self.etcd, "HOST": "127.0.0.1", "LISTEN": "127.0.0.1:0", "METRICS": "127.0.0.1:0"}
        here |= {"DEVICE": "cpu", "MODEL": str(TINY), "CACHE": str(self.cluster.folder / "cache")}
        arguments, given = self.settings(role)
        variables = {"BATON_STAGE_TIMEOUT": "60", "BATON_DEVICE": "cpu"}
        for name, value in given.items():
            if name.startswith("BATON_"):
                assert re.search(rf"\b{name}\b", self.manual), f"Baton doesn't read {name}"
                value = str(self.cluster.folder / Path(value).name) if name.endswith(("_FILE", "_CONFIG")) else value
                variables[name] = here.get(name.removeprefix("BATON_"), value)
        self.cluster.start(BATON, *arguments, **variables | more)
        return self.cluster.processes[-1]

    def coordinator(self, probe: str = "/health", **more: str) -> str:
        url = f"http://127.0.0.1:{(port := free_port())}"
        self.cluster.coordinators[url] = self.start("coordinator", BATON_PORT=str(port), **more)
        eventually("readiness", lambda: fetch(url + probe))
        return url


def test_the_compose_settings_form_a_cluster_that_prometheus_is_told_of(cluster: Cluster) -> None:
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    names = [name for name, service in services.items() if service.get("command") == ["serve"]]
    config = yaml.safe_load((ROOT / "ops/monitoring/prometheus.yml").read_text())["scrape_configs"]
    assert config[0]["static_configs"][0]["targets"] == [f"{name}:8000" for name in names]
    shared_name = urlsplit(config[1]["http_sd_configs"][0]["url"]).hostname
    assert all(shared_name in services[name]["networks"]["default"]["aliases"] for name in names)
    [secret] = services["prometheus"]["secrets"]
    assert config[0]["authorization"]["credentials_file"] == f"/run/secrets/{secret}"

    deployment = Deployment(cluster, of_compose)
    # The keys are those that the manual's commands make.
    [commands] = re.findall(r"(?s)\n(mkdir -m 700 secrets.*?)\ndocker", (ROOT / "docs/operations.md").read_text())
    subprocess.run(["bash", "-ec", commands], cwd=cluster.folder, check=True)
    made = cluster.folder / "secrets"
    assert all((made / it).is_file() for service in services.values() for it in service.get("secrets", []))
    (cluster.folder / "api-key").write_text(f"{API_KEY} name=alice\n{(made / 'api-key').read_text()}")
    _, cluster.url = [deployment.coordinator() for _ in names]
    cluster.complete()
    status = cluster.status()
    assert len(status["stages"]) == 2 and not status["coordinator"]["in_charge"]
    assert 'key="alice"' in fetch(f"{cluster.url}/metrics", key=(made / secret).read_text().strip())
    assert "layers" in run(BATON, "replan", "--admin-key-file", cluster.folder / "admin-key", cluster.url)
    assert run(BATON, "doctor", "--etcd", deployment.etcd).count("\nLink ") == 2


def test_the_systemd_settings_form_a_cluster_whose_keys_a_reload_changes(cluster: Cluster) -> None:
    cluster.url = Deployment(cluster, of_systemd).coordinator()
    cluster.complete()
    assert len(cluster.status()["stages"]) == 2

    (etc := cluster.folder / "etc").mkdir()
    (etc / "api-key").write_text("a-newer-key\n")
    (etc / "admin-key").write_text(ADMIN_KEY)
    unit = (DEPLOY / "systemd/baton-coordinator.service").read_text()
    assert of_systemd("coordinator")[1]["BATON_API_KEY_FILE"] == "%t/baton-coordinator/api-key"
    unit = unit.replace("/etc/baton", str(etc)).replace("%t/baton-coordinator", str(cluster.folder))
    for command in re.findall(r"(?m)^ExecReload=\+?(.*)", unit):
        run(*command.replace("$MAINPID", str(cluster.coordinators[cluster.url].pid)).split())
    eventually("the new key", lambda: fetch(f"{cluster.url}/v1/models", key="a-newer-key"))
    with pytest.raises(HTTPError, match="401"):
        fetch(f"{cluster.url}/v1/models")


def test_the_kubernetes_settings_form_a_fleet_that_rolls_with_no_failed_request(cluster: Cluster) -> None:
    """It takes the steps that the Deployment and the StatefulSet would, and stands in for their service."""
    probe = manifest("coordinator", "template")["template"]["spec"]["containers"][0]["readinessProbe"]["httpGet"]
    deployment = Deployment(cluster, of_kubernetes)
    start = partial(deployment.coordinator, probe["path"], BATON_SHUTDOWN_DELAY="1", BATON_REBALANCE_DELAY="0.5")
    endpoints = [start(), start()]
    cluster.await_replicas(endpoints[1])
    outcomes: list[object] = []
    routing = threading.Lock()

    def ask() -> None:
        with routing:
            url = endpoints[len(outcomes) % len(endpoints)]
            try:
                outcomes.append(cluster.complete(url=url))
            except HTTPError as error:
                outcomes.append(error.read())
            except OSError as error:
                outcomes.append(error)

    def serving() -> set[int]:
        stages = json.loads(fetch(f"{endpoints[0]}/cluster"))["stages"]
        return {stage["pid"] for stage in stages if stage["state"] == "serving"}

    with repeating(lambda: (ask(), time.sleep(0.02))):
        for old in list(endpoints):
            endpoints.append(start())
            with routing:
                endpoints.remove(old)
            cluster.coordinators[old].terminate()
            assert cluster.coordinators[old].wait(120) == 0
        # As in the StatefulSet, each ends before its successor starts. Nobody asks for a new plan.
        for stage in deployment.stages:
            stage.terminate()
            assert stage.wait(120) == 0
            new = deployment.start("stage").pid
            eventually("the new stage's use", lambda new=new: new in serving())
    assert set(outcomes) == {None}
    cluster.url = endpoints[0]
    # A stage counts as serving while its replica is still being probed.
    eventually("both replicas", lambda: [replica["ready"] for replica in cluster.status()["replicas"]] == [True, True])


@pytest.mark.parametrize("role", ["stage", "coordinator"])
def test_a_unit_is_always_restarted_and_has_root_make_the_gpus_device_files(role: str) -> None:
    unit, service = (DEPLOY / f"systemd/baton-{role}.service").read_text().split("[Service]")
    assert "\nStartLimitIntervalSec=0\n" in unit and "\nRestart=always\n" in service
    # With these prefixes they run outside the sandbox, and may fail on a host that has no GPU.
    assert re.findall(r"(?m)^ExecStartPre=-\+\S*/(\S+)", service) == ["nvidia-smi", "nvidia-modprobe"]
    [status] = re.findall(r"RestartPreventExitStatus=(\d+)", service)
    assert subprocess.run([BATON, "stage", "--no-such-flag"], capture_output=True).returncode == int(status)
