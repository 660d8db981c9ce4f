"""examples/mnist/kubernetes, on a real API server and Job controller.

There is no kubelet: the tests report how pods ended, and one runs their commands, as it would.
"""

import base64
import contextlib
import json
import re
import signal
import subprocess
import sys
import uuid

import pytest
import yaml
from helpers import ROOT, Container, events
from mnist_runs import ENDLESS, EXAMPLE, assert_undisturbed, wait_for

from resilient import Cluster, testing

pytestmark = pytest.mark.clusters

MANIFESTS = EXAMPLE / "kubernetes"
INDEX = "batch.kubernetes.io/job-completion-index"
KUBECONFIG = {
    "clusters": [
        {
            "name": "c",
            "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True},
        }
    ],
    "users": [{"name": "u", "user": {"token": "test"}}],
    "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
    "current-context": "x",
}


@pytest.fixture(scope="module")
def client(tools, serve, tmp_path_factory):
    folder, programs = tmp_path_factory.mktemp("kubernetes"), tools / "kubernetes" / "bin"
    (folder / "config").write_text(json.dumps(KUBECONFIG))
    (folder / "tokens").write_text("test,admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, timeout=120)
    serve(programs / "etcd", "--unsafe-no-fsync", cwd=folder)
    serve(
        programs / "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",
        cwd=folder,
    )
    command = [programs / "kubectl", f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache"]
    wait_for(lambda: subprocess.run([*command, "get", "--raw=/readyz"], timeout=60).returncode == 0)
    flags = ["--kubeconfig=config", "--controllers=job", "--leader-elect=false", "--secure-port=0"]
    serve(programs / "kube-controller-manager", *flags, cwd=folder)
    return command


class Job:
    """A Job's manifest, applied in a namespace of its own."""

    def __init__(self, client, manifest="job.yaml"):
        namespace = uuid.uuid4().hex
        self._command = [*client, f"--namespace={namespace}", "--output=json"]
        self.kubectl("create", "namespace", namespace)
        files = "network-policy.yaml", "volume.yaml", manifest
        self.kubectl("apply", *(f"--filename={MANIFESTS / name}" for name in files))

    def kubectl(self, *arguments, **options):
        command = [*self._command, *arguments]
        return json.loads(subprocess.check_output(command, text=True, timeout=120, **options))

    def pods(self, count=2):
        """Waits for so many live pods, and gives them in the order of any indices."""

        def live():
            found = self.kubectl("get", "pods", "--field-selector=status.phase=Pending")["items"]
            return len(found) == count and found

        return sorted(wait_for(live), key=lambda pod: pod["metadata"]["labels"].get(INDEX, ""))

    def end(self, pod, code, evicted=False):
        container = {"name": pod["spec"]["containers"][0]["name"]}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "containerStatuses": [{**container, "state": {"terminated": {"exitCode": code}}}],
            "conditions": [{"type": "DisruptionTarget", "status": "True"}] if evicted else [],
        }
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)

    def keep_secret(self, values):
        literals = (f"--from-literal={key}={value}" for key, value in values.items())
        self.kubectl("create", "secret", "generic", "mnist-bucket", *literals)

    def start(self, pod, *arguments, address=None, **more):
        """Runs the pod's command, with its environment and its $(VARIABLES)."""

        def secret(name):
            data = self.kubectl("get", "secret", name)["data"]
            return {key: base64.b64decode(value).decode() for key, value in data.items()}

        (container,) = pod["spec"]["containers"]
        fields = {"status.podIP": address}
        for kind in ("labels", "annotations"):
            fields |= {
                f"metadata.{kind}['{k}']": v for k, v in pod["metadata"].get(kind, {}).items()
            }
        environ = secret(container["envFrom"][0]["secretRef"]["name"])
        for variable in container["env"]:
            match variable.get("valueFrom"):
                case {"secretKeyRef": place}:
                    environ[variable["name"]] = secret(place["name"])[place["key"]]
                case {"fieldRef": place}:
                    environ[variable["name"]] = fields[place["fieldPath"]]
                case None:
                    environ[variable["name"]] = variable["value"]
        words = [*container["command"], *container["args"]]
        command = [re.sub(r"\$\((\w+)\)", lambda name: environ[name[1]], word) for word in words]
        return Container([*command, *arguments], environ | more, cwd=ROOT)

    def status(self):
        return self.kubectl("get", "job", "mnist")["status"]

    def outcome(self, kind):
        def found():
            return [each for each in self.status().get("conditions", []) if each["type"] == kind]

        return wait_for(found)[0]["reason"]


@pytest.fixture
def job(client):
    return Job(client)


def test_each_pod_finds_the_cluster_by_the_names_that_the_service_gives(job):
    pods, service = job.pods(), job.kubectl("get", "service", "mnist")
    assert service["spec"]["clusterIP"] == "None"
    names = [f"{pod['spec']['hostname']}.{service['metadata']['name']}" for pod in pods]
    for rank, pod in enumerate(pods):
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        job.kubectl("get", "pvc", pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"])
        environ = {}
        for variable in pod["spec"]["containers"][0]["env"]:
            if "valueFrom" in variable:
                assert INDEX in variable["valueFrom"]["fieldRef"]["fieldPath"]
            environ[variable["name"]] = variable.get("value", pod["metadata"]["labels"][INDEX])
        cluster = Cluster.from_env(environ)
        assert [worker.split(":")[0] for worker in cluster.workers] == names
        assert cluster.rank == rank


@pytest.mark.parametrize("evicted, retries", [(True, 0), (False, 1)])
def test_a_killed_pod_costs_a_retry_unless_it_was_evicted(job, evicted, retries):
    first, second = job.pods()
    job.end(first, 137, evicted)
    job.end(second, 143)
    for pod in job.pods():
        job.end(pod, 0)
    job.outcome("Complete")
    assert job.status().get("failed", 0) == retries


def test_a_bug_fails_the_job(job):
    job.end(job.pods()[1], 1)
    assert job.outcome("FailureTarget") == "PodFailurePolicy"


@pytest.mark.parametrize("form", ["", "-bucket"])
def test_the_tfjob_has_a_valid_pod_like_the_jobs_and_the_policy_covers_both(client, form):
    job = Job(client, f"job{form}.yaml")
    tfjob = yaml.safe_load((MANIFESTS / f"tfjob{form}.yaml").read_text())
    pod = tfjob["spec"]["tfReplicaSpecs"]["Worker"]["template"] | {
        "apiVersion": "v1",
        "kind": "Pod",
    }
    pod["metadata"]["name"] = "tfjob"
    made = job.kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
    pods = job.pods()
    ours, theirs = made["spec"]["containers"][0], pods[0]["spec"]["containers"][0]
    for field in ("image", "command", "args", "envFrom" if form else "volumeMounts"):
        assert ours[field] == theirs[field]
    assert all(variable in theirs["env"] for variable in ours["env"])

    policy = job.kubectl("get", "networkpolicy", "mnist")["spec"]
    selector = policy["podSelector"]
    assert policy["policyTypes"] == ["Ingress"]
    assert policy["ingress"] == [{"from": [{"podSelector": selector}]}]
    for each in (made, *pods):
        assert {}.items() < selector["matchLabels"].items() <= each["metadata"]["labels"].items()


def test_the_command_takes_the_arguments(job):
    container = job.pods()[0]["spec"]["containers"][0]
    check = [sys.executable, "-m", *container["command"], *container["args"], "--only_check_args"]
    subprocess.run(check, cwd=ROOT, check=True, timeout=300)


@pytest.mark.parametrize("name", ["job", "tfjob"])
def test_the_bucket_form_differs_only_in_its_storage(name):
    def rest(node):
        if isinstance(node, list):
            return [rest(each) for each in node if "DIRECTORY" not in str(each)[:30].upper()]
        if isinstance(node, dict):
            storage = "volumes", "volumeMounts", "envFrom"
            return {key: rest(value) for key, value in node.items() if key not in storage}
        return node

    volume, bucket = ((MANIFESTS / f"{name}{form}.yaml").read_text() for form in ("", "-bucket"))
    assert rest([*yaml.safe_load_all(volume)]) == rest([*yaml.safe_load_all(bucket)])
    assert "volume" not in str([*yaml.safe_load_all(bucket)])


@pytest.mark.extra
def test_pods_train_into_a_bucket_as_pid_1_through_an_eviction(client, bucket):
    url, credentials = bucket
    job = Job(client, "job-bucket.yaml")
    job.keep_secret({**credentials, "DIRECTORY": url})

    def start(pod):
        return stack.enter_context(job.start(pod, ENDLESS))

    with contextlib.ExitStack() as stack:
        pods = job.pods()
        evicted, peer = map(start, pods)
        wait_for(lambda: events("train", url))
        evicted.send_signal(signal.SIGTERM)
        assert evicted.wait() == 143
        job.end(pods[0], 143, evicted=True)
        replacement = start(job.pods()[0])
        wait_for(lambda: len(events("train", url)) == 2)
        for container in (replacement, peer):  # as when the job is deleted
            container.send_signal(signal.SIGTERM)
        assert [replacement.wait(), peer.wait()] == [143, 143]
    assert_undisturbed(url)


def test_a_pools_lost_pods_are_replaced_uncounted_until_the_run_has_finished(client):
    job = Job(client, "job-pool.yaml")
    evicted, noticed, *_ = job.pods(4)
    job.end(evicted, 137, evicted=True)
    job.end(noticed, 143)
    first, late, *others = job.pods(4)
    job.end(first, 0)
    wait_for(lambda: job.status().get("succeeded"))
    job.end(late, 143, evicted=True)  # Nothing is left for a replacement to do.
    for pod in others:
        job.end(pod, 0)
    job.outcome("Complete")
    assert "failed" not in job.status() and len(job.kubectl("get", "pods")["items"]) == 6


def test_a_pools_pods_are_under_the_policy_and_take_their_arguments_and_a_bug_ends_them(
    client, tmp_path, capfd
):
    job = Job(client, "job-pool.yaml")
    pod = job.pods(4)[0]
    policy = job.kubectl("get", "networkpolicy", "mnist")["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert "ports" not in policy["ingress"][0]
    job.keep_secret({"DIRECTORY": tmp_path / "run", "POOLS": tmp_path / "pools"})
    with job.start(pod, "--only_check_args", address="127.0.0.7") as container:
        assert container.wait() == 0
    output, uid = capfd.readouterr().err, job.kubectl("get", "job", "mnist")["metadata"]["uid"]
    assert "host 127.0.0.7:" in output and f"pools/{uid}" in output
    job.end(pod, 1)
    assert job.outcome("FailureTarget") == "PodFailurePolicy"


@pytest.mark.extra
def test_a_pools_pods_train_on_through_an_eviction_and_complete_the_job(client, bucket):
    url, credentials = bucket
    job = Job(client, "job-pool.yaml")
    job.keep_secret({**credentials, "DIRECTORY": url, "POOLS": f"{url}-pools"})
    running = {}

    def start(pod):
        number = 11 + len(running)  # Unlike real pods, these share their ports.
        own = {"address": f"127.0.0.{number}", "RESILIENT_PORT": f"2{number}00"}
        container = stack.enter_context(job.start(pod, **own))
        running[pod["metadata"]["name"]] = container
        return container

    def trains_on(hosts, after=0):
        assert any(container.poll() is None for container in running.values())
        sizes = {event["attempt"]: event["hosts"] for event in events("start", url)}
        trained = (event["attempt"] for event in events("train", url))
        return next((n for n in trained if n > after and sizes.get(n) == hosts), None)

    with contextlib.ExitStack() as stack:
        pods = job.pods(4)[:3]  # The last finds no node until the others have ended.
        evicted, *peers = map(start, pods)
        attempt = wait_for(lambda: trains_on(3))
        evicted.send_signal(signal.SIGTERM)
        assert evicted.wait() == 143
        job.end(pods[0], 143, evicted=True)
        wait_for(lambda: trains_on(2, attempt))
        replacement, latecomer = (p for p in job.pods(4) if p["metadata"]["name"] not in running)
        peers.append(start(replacement))
        for pod, container in zip([*pods[1:], replacement], peers, strict=True):
            job.end(pod, container.wait(600))
        job.end(latecomer, start(latecomer).wait())
    job.outcome("Complete")
    assert job.status()["succeeded"] == 4 and "failed" not in job.status()
    run = testing.run(EXAMPLE / "train.py", ["--steps=600"], workers=4, directory="undisturbed")
    assert run.exit_code == 0 and testing.differences(url, "undisturbed") == []
