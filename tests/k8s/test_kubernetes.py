"""Manifests against a real API server, and their commands run as the kubelet and KubeRay would run them."""

import json
import re
import shlex
import signal
import subprocess
import sys

import pytest
import yaml
from support import ROOT, TINY_MODEL, assert_same_weights, format_flags, run_cli, wait_until
from two_hosts import HOST_ADDRESSES, open_two_hosts, start_on_host

from pathgcn.k8s.write_examples import render_examples
from pathgcn.trainer import train
from pathgcn.trainer.run import Run

pytestmark = pytest.mark.xdist_group("kubernetes")
SHELL_METACHARACTERS = """a b 'c' "d" $HOME $(POD_INDEX) $$ ${local_rank}; e"""
POD_FLAGS = ["--image", "example/pathgcn:1", "--volume-claim", "data", "--secret", "keys", "--workers", 2, "--gpus", 2]
POD_FLAGS += ["--node-selector", "pool=gpu", "--toleration", "spot=true:NoSchedule", "--toleration", "gpu"]
TRAIN_JOB = [*POD_FLAGS, "--", "pathgcn", "train", "s3://bucket/store", "--out", "run"]
DEVICE_COMMANDS = [
    ["train", "store", "--out", "run"],
    ["evaluate", "run"],
    ["predict", "run", "--out", "rows.csv"],
    ["tune", "store", "--out", "study"],
    ["reproduce", "semi", "--data", "data", "--out", "study"],
]
PODS_PATH = "/api/v1/namespaces/strict/pods"
REQUEST_SCRIPT = """
import json, ssl, sys, urllib.request as r
method, path, authority = sys.argv[1:]
kind = "merge-patch+json" if method == "PATCH" else "yaml"
headers = {"Authorization": "Bearer admin-token", "Content-Type": f"application/{kind}"}
request = r.Request("https://127.0.0.1:6443" + path, sys.stdin.buffer.read() or None, headers, method=method)
try: response = r.urlopen(request, context=ssl.create_default_context(cafile=authority))
except r.HTTPError as error: response = error
print(json.dumps([response.status, response.read().decode()]))
"""
MOCK_KUBELET_SCRIPT = """
import http.server, ssl, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(f"output of {self.path}\\n".encode())
server, tls = http.server.HTTPServer(("192.0.2.2", 10250), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*sys.argv[1:])
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


def render_manifests(*argv):
    return list(yaml.safe_load_all(run_cli("submit", "k8s", "--dry-run", *argv)))


def expand_variables(text, variables):
    """The kubelet's expansion of commands and arguments."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


def parse_with_shell(command_line):
    print_argv = shlex.join([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    return json.loads(subprocess.check_output(["bash", "-c", f"{print_argv} {command_line}"]))


def get_pod_templates(job):
    """The workers' template comes first."""
    spec = job["spec"]
    if job["kind"] == "Job":
        return [spec["template"]]
    cluster = spec["rayClusterSpec"]
    groups = [cluster["workerGroupSpecs"][0], cluster["headGroupSpec"]]
    return [*(group["template"] for group in groups), spec["submitterPodTemplate"]]


class ApiServer:
    """kube-apiserver and etcd, inside a sandbox."""

    def __init__(self, sandbox, program):
        self.sandbox, home = sandbox, sandbox.home
        self.certificate, key = home / "apiserver.crt", home / "key.pem"
        subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (home / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        sandbox.start(program("etcd"), f"--data-dir={home / 'etcd'}", "--unsafe-no-fsync")
        sandbox.start(
            program("kube-apiserver"),
            "--etcd-servers=http://127.0.0.1:2379",
            f"--cert-dir={home}",
            "--bind-address=127.0.0.1",
            "--advertise-address=192.0.2.1",
            "--endpoint-reconciler-type=none",
            f"--token-auth-file={home / 'tokens.csv'}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount",
        )
        sandbox.await_port(6443)
        wait_until(lambda: self.send_request("GET", "/readyz")[0] == 200)
        sandbox.env["KUBECONFIG"] = str(self.write_kubeconfig("config"))

    def send_request(self, method, path, body=""):
        """Return the response's status code and body."""
        command = [*self.sandbox.enter, sys.executable, "-c", REQUEST_SCRIPT, method, path, self.certificate]
        text = body if isinstance(body, str) else json.dumps(body)
        return json.loads(subprocess.check_output(command, input=text, env=self.sandbox.env, text=True))

    def create_object(self, path, manifest):
        status, body = self.send_request("POST", path, manifest)
        assert status == 201, body

    def write_kubeconfig(self, name, token="admin-token", port=6443):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(self.certificate)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "strict"}}],
            "current-context": "test",
        }
        path = self.sandbox.home / name
        path.write_text(json.dumps(kubeconfig))
        return path

    def run_submit(self, *argv, **options):
        return self.sandbox.cli("submit", *argv, **options)


@pytest.fixture(scope="module")
def api(sandboxes, program, shared):
    with sandboxes() as sandbox:
        server = ApiServer(sandbox, program)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        server.create_object("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
        assert "has no KubeRay" in server.run_submit("k8s", *TRAIN_JOB, fails=True)
        ray_job_crd = (shared / "k8s/rayjob-crd.yaml").read_text()
        server.create_object("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", ray_job_crd)
        wait_until(lambda: server.send_request("GET", "/apis/ray.io/v1/rayjobs")[0] == 200)
        yield server


@pytest.mark.parametrize(
    ("kind", "path", "running_status"),
    [
        ("rayjob", "/apis/ray.io/v1/namespaces/strict/rayjobs", {"jobDeploymentStatus": "Running"}),
        ("job", "/apis/batch/v1/namespaces/strict/jobs", {"active": 2, "startTime": "2027-01-01T00:00:00Z"}),
    ],
    ids=["rayjob", "job"],
)
def test_api_server_accepts_job_and_rejects_invalid_variants(api, kind, path, running_status):
    def create_pod(template):
        pod = template | {"metadata": template["metadata"] | {"generateName": "pod-"}}
        return api.send_request("POST", f"{PODS_PATH}?fieldValidation=Strict", pod)

    name = api.run_submit("k8s", "--kind", kind, *TRAIN_JOB).strip()
    assert api.run_submit("status", name, "--json")["status"] == "pending"
    assert "no started pod" in api.run_submit("logs", name, fails=True)
    job = render_manifests("--kind", kind, "--name", name, *TRAIN_JOB)[0]
    templates = get_pod_templates(job)
    for template in templates:  # The security level is enforced on pods only.
        assert create_pod(template)[0] == 201
    worker = templates[0]["spec"]
    assert worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert worker["nodeSelector"] == {"pool": "gpu"}

    worker["securityContext"]["runAsUser"] = 0
    status, message = create_pod(templates[0])
    assert status == 403 and "violates PodSecurity" in message
    worker["containers"][0]["imag"] = "typo"
    status, message = api.send_request("POST", f"{path}?fieldValidation=Strict", job | {"metadata": {"name": "bad"}})
    assert status == 400 and "imag" in message

    assert api.send_request("PATCH", f"{path}/{name}/status", {"status": running_status})[0] == 200
    job_status = api.run_submit("status", name, "--json")
    assert job_status["status"] == "running" and len(job_status["pods"]) == len(templates)
    assert "already exists" in api.run_submit("k8s", "--kind", kind, "--name", name, *TRAIN_JOB, fails=True)
    api.run_submit("stop", name)
    assert "submitted no job" in api.run_submit("status", name, fails=True)


def test_missing_namespace_is_not_reported_as_missing_kuberay(api):
    assert 'namespaces "absent" not found' in api.run_submit("k8s", "--namespace", "absent", *TRAIN_JOB, fails=True)


def test_logs_come_from_rank_zero(api):
    sandbox = api.sandbox
    sandbox.run("ip", "address", "add", "192.0.2.2/32", "dev", "lo")
    sandbox.start(sys.executable, "-c", MOCK_KUBELET_SCRIPT, api.certificate, sandbox.home / "apiserver.key")
    sandbox.await_port(10250)
    node = {"metadata": {"name": "host"}, "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.2"}]}}
    api.create_object("/api/v1/nodes", node)
    argv = ["--kind", "job", "--name", "test", *TRAIN_JOB]
    api.run_submit("k8s", *argv)
    template = render_manifests(*argv)[0]["spec"]["template"]
    for index in "01":
        annotations = {"batch.kubernetes.io/job-completion-index": index}
        metadata = template["metadata"] | {"name": f"test-{index}", "annotations": annotations}
        api.create_object(PODS_PATH, {"metadata": metadata, "spec": template["spec"] | {"nodeName": "host"}})
        api.send_request("PATCH", f"{PODS_PATH}/test-{index}/status", {"status": {"phase": "Running"}})
    assert api.run_submit("logs", "test", "--follow").startswith("output of /containerLogs/strict/test-0/pathgcn")


def test_reports_invalid_kubeconfig(api, tmp_path):
    (tmp_path / "malformed").write_text("- not: [a, kubeconfig")
    expected_messages = {
        api.write_kubeconfig("token", token="wrong"): "credentials",
        api.write_kubeconfig("port", port=9): "Cannot reach",
        tmp_path / "malformed": "Cannot use",
        tmp_path / "missing": "Cannot use",
    }
    for path, message in expected_messages.items():
        assert message in api.run_submit("k8s", "--kubeconfig", path, *TRAIN_JOB, fails=True)


def test_ray_job_satisfies_kuberay_and_preserves_arguments():
    store = f"/data/{SHELL_METACHARACTERS}"
    (job,) = render_manifests(*POD_FLAGS, "--", "train", store, "--out", "run")
    spec = job["spec"]
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,46}", job["metadata"]["name"])
    assert spec["shutdownAfterJobFinishes"] and spec["backoffLimit"]
    assert spec["rayClusterSpec"]["authOptions"] == {"mode": "token"} and spec["rayClusterSpec"]["rayVersion"]
    submitter_argv = parse_with_shell(expand_variables(spec["entrypoint"], {"POD_INDEX": "9"}))
    head_argv = parse_with_shell(shlex.join(submitter_argv))
    assert head_argv[-3:] == [store, "--out", "run"]
    assert {"--ray=auto", "--workers=4", "--device=cuda"} <= set(head_argv)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--", "train", "s3://b/store", "--out", "run"], "pod's own disk"),
        (["--volume-claim", "c", "--", "train", "/data/../tmp/store", "--out", "run"], "pod's own disk"),
        (["--name", "Bad_Name", "--", "info", "s3://b/store"], "lower-case"),
        (["--workers", 2, "--", "train", "s3://b/s", "--out", "s3://b/r", "--workers", 3], "asks for 3 ranks"),
        (["--", "train", "s3://b/s", "--out", "s3://b/r", "--dropout", 7], "--dropout"),
        (["--gpus", 1, "--", "evaluate", "s3://b/r", "--device", "auto"], "may leave --gpus 1 unused"),
        (["--gpus", 8, "--cpus", 4, "--", "evaluate", "s3://b/r"], "Ray needs 8 in each pod"),
        (["--kind", "job", "--workers", 2, "--", "tune", "s3://b/s", "--out", "s3://b/t"], "Use --kind rayjob"),
        (["--", "info", "s3://key:secret@b/s"], "credentials"),
        (["--", "submit", "status", "name"], "not a command that can be submitted"),
    ],
)
def test_rejects_invalid_job_before_submitting(argv, message):
    assert message in run_cli("submit", "k8s", "--image", "i", "--dry-run", *argv, fails=True)


def render_worker(*argv):
    """The job, its worker container, and the pathgcn arguments that it runs."""
    job = render_manifests("--image", "i", "--volume-claim", "c", *argv)[0]
    container = get_pod_templates(job)[0]["spec"]["containers"][0]
    return job, container, container.get("args") or shlex.split(job["spec"]["entrypoint"])


@pytest.mark.parametrize("kind", ["rayjob", "job"])
@pytest.mark.parametrize("argv", DEVICE_COMMANDS, ids=lambda argv: argv[0])
def test_gpu_jobs_require_cuda_and_spill_to_the_pod(kind, argv):
    _, container, arguments = render_worker("--kind", kind, "--gpus", 8, "--", *argv)
    assert "--device=cuda" in arguments and ("--ray=auto" in arguments) == (kind == "rayjob")
    assert container["resources"]["limits"]["cpu"] == "8"
    (scratch_mount,) = [mount for mount in container["volumeMounts"] if mount["name"] == "scratch"]
    assert f"--scratch={scratch_mount['mountPath']}" in arguments


def test_default_cpus_cover_the_threads_of_all_ranks():
    _, container, _ = render_worker("--gpus", 4, "--", "train", "store", "--out", "run", "--threads", 3)
    assert container["resources"]["limits"]["cpu"] == "12"


def test_study_gets_a_gpu_for_each_concurrent_trial():
    job, _, _ = render_worker("--gpus", 2, "--", "tune", "store", "--out", "study", "--workers", 5)
    assert job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"] == 3


def test_ray_job_pods_wait_for_the_checkpoint():
    job, _, _ = render_worker("--grace-seconds", 300, "--", "train", "store", "--out", "run")
    for template in get_pod_templates(job)[:2]:
        (container,) = template["spec"]["containers"]
        assert template["spec"]["terminationGracePeriodSeconds"] == 300 and container["lifecycle"]["preStop"]
        assert {"name": "RAY_JOB_STOP_WAIT_TIME_S", "value": "290"} in container["env"]


def test_image_searches_the_gke_driver_directory():
    (search_path,) = re.findall(r"^ENV LD_LIBRARY_PATH=(.*)", (ROOT / "k8s/Dockerfile").read_text(), re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in search_path.split(":")


def test_example_manifests_are_up_to_date():
    assert {path.name: path.read_text() for path in (ROOT / "k8s/examples").iterdir()} == render_examples()


def test_indexed_job_restarts_inside_its_pods_and_resumes(sandboxes, store, tmp_path):
    options, run = TINY_MODEL | {"epochs": 150, "patience": 0}, tmp_path / SHELL_METACHARACTERS
    argv = ["train", store, "--out", run, *format_flags(options), "--checkpoint-seconds", 0.2]
    argv += ["--scratch", tmp_path / "scratch"]
    pod_options = {"kind": "job", "name": "job", "image": "i", "workers": 2, "cpus": 1}
    pod_options |= {"volume_claim": "c", "mount": store.parents[1]}
    job, service, _ = render_manifests(*format_flags(pod_options), "--", *argv)
    pod_spec = job["spec"]["template"]["spec"]
    assert pod_spec["subdomain"] == service["metadata"]["name"] and job["spec"]["completions"] == 2
    dns_records = [f"{address} job-{index}.job job-{index}" for index, address in enumerate(HOST_ADDRESSES)]

    def start_pod(index):
        container = pod_spec["containers"][0]
        variables = {entry["name"]: entry.get("value", str(index)) for entry in container["env"]}
        command = [expand_variables(argument, variables) for argument in container["command"] + container["args"]]
        process_options = {"env": variables, "cwd": container["workingDir"]}
        return start_on_host(hosts[index], f"job-{index}", dns_records, *command, **process_options)

    def wait_for_new_checkpoint(resume_count):
        wait_until(lambda: pods[0].log.read_text().count("Resuming after") == resume_count or has_exited_pod(), 200)
        previous = set(Run(run).list_checkpoints())
        wait_until(lambda: set(Run(run).list_checkpoints()) - previous or has_exited_pod(), 200)
        assert not has_exited_pod(), pods[0].log.read_text()

    def has_exited_pod():
        return any(pod.poll() is not None for pod in pods)

    with open_two_hosts(sandboxes) as hosts:
        pods = [start_pod(0), start_pod(1)]
        wait_for_new_checkpoint(resume_count=0)
        (rank,) = pods[1].children()
        rank.kill()
        wait_for_new_checkpoint(resume_count=1)
        pods[1].send_signal(signal.SIGTERM)  # An eviction. Only that pod is replaced.
        assert pods[1].wait(90)
        pods[1] = start_pod(1)
        assert [process.wait(200) for process in pods] == [0, 0], pods[0].log.read_text()
        assert pods[0].log.read_text().count("Resuming after step") == 2
    train(store, tmp_path / "local", step_batches=2, **options)
    assert_same_weights(run, tmp_path / "local", 2e-3)
