"""The deployment files: validators check their form, and their settings are tried on real processes."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import yaml
from harness import API_KEY, BATON, CLUSTER_KEY, ROOT, TINY, Cluster, eventually, fetch, free_port, run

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
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (DEPLOY / "compose.yaml").read_text())
    service = yaml.safe_load(text)["services"][role]
    files = [value for name, value in service["environment"].items() if name.endswith("_FILE")]
    assert files == [f"/run/secrets/{secret}" for secret in service["secrets"]]
    return service["command"], of_image() | {name: str(value) for name, value in service["environment"].items()}


def of_kubernetes(role: str) -> Settings:
    documents = yaml.safe_load_all((DEPLOY / f"kubernetes/{role}.yaml").read_text())
    [container] = next(it["spec"]["template"]["spec"]["containers"] for it in documents if "template" in it["spec"])
    return container["args"], of_image() | {entry["name"]: entry.get("value", "") for entry in container["env"]}


def of_systemd(role: str) -> Settings:
    text = "".join((DEPLOY / "systemd" / name).read_text() for name in [f"baton-{role}.service", f"{role}.env"])
    text = re.sub(r"(?m)^#.*", "", text)
    return re.findall(r"ExecStart=\S+ (\w+)", text), dict(re.findall(r"(BATON_\w+)=(\S+)", text))


def test_a_pods_weight_cache_fits_its_volume() -> None:
    [volume] = re.findall(r"storage: (\d+)Gi", (DEPLOY / "kubernetes/stage.yaml").read_text())
    assert int(of_kubernetes("stage")[1]["BATON_CACHE_SIZE"].removesuffix("GiB")) < int(volume)


@pytest.mark.parametrize("settings", [of_compose, of_kubernetes, of_systemd])
def test_the_settings_form_a_cluster(cluster: Cluster, settings: Callable[[str], Settings]) -> None:
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    urls = [f"--{kind}-client-urls={etcd}" for kind in ["listen", "advertise"]]
    urls += [f"--{kind}-peer-urls={peer}" for kind in ["listen", "initial-advertise"]]
    cluster.start("etcd", f"--data-dir={cluster.folder}/etcd", f"--initial-cluster=default={peer}", *urls)
    (cluster.folder / "cluster-key").write_text(CLUSTER_KEY + "\n")
    (cluster.folder / "api-key").write_text(API_KEY + "\n")
    (cluster.folder / "admin-key").write_text("an-admin-key\n")
    # Only what names a host, a device, a model or a path is changed.
    here = {"ETCD": etcd, "HOST": "127.0.0.1", "LISTEN": "127.0.0.1:0", "METRICS": "127.0.0.1:0", "DEVICE": "cpu"}
    here |= {"MODEL": str(TINY), "CACHE": str(cluster.folder / "cache")}
    manual = run(BATON, "serve", "--help") + run(BATON, "stage", "--help") + (ROOT / "docs/usage.md").read_text()
    for role in ["stage", "stage", "coordinator"]:
        arguments, given = settings(role)
        variables = {"BATON_PORT": str(port), "BATON_STAGE_TIMEOUT": "60", "BATON_DEVICE": "cpu"}
        for name, value in given.items():
            if name.startswith("BATON_"):
                assert re.search(rf"\b{name}\b", manual), f"Baton doesn't read {name}"
                value = str(cluster.folder / Path(value).name) if name.endswith("_FILE") else value
                variables[name] = here.get(name.removeprefix("BATON_"), value)
        cluster.start(BATON, *arguments, **variables)

    cluster.url = f"http://127.0.0.1:{port}"
    eventually("readiness", lambda: fetch(f"{cluster.url}/health"))
    cluster.complete()
    assert len(cluster.status()["stages"]) == 2
    assert "layers" in run(BATON, "replan", "--admin-key-file", cluster.folder / "admin-key", cluster.url)
    assert run(BATON, "doctor", "--etcd", etcd).count("\nLink ") == 2


@pytest.mark.parametrize("role", ["stage", "coordinator"])
def test_a_unit_is_always_restarted_and_has_root_make_the_gpus_device_files(role: str) -> None:
    unit, service = (DEPLOY / f"systemd/baton-{role}.service").read_text().split("[Service]")
    assert "\nStartLimitIntervalSec=0\n" in unit and "\nRestart=always\n" in service
    # With these prefixes they run outside the sandbox, and may fail on a host that has no GPU.
    assert re.findall(r"(?m)^ExecStartPre=-\+\S*/(\S+)", service) == ["nvidia-smi", "nvidia-modprobe"]
    [status] = re.findall(r"RestartPreventExitStatus=(\d+)", service)
    assert subprocess.run([BATON, "stage", "--no-such-flag"], capture_output=True).returncode == int(status)
