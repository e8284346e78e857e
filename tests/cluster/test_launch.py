"""Ray's own launcher and autoscaler bring up each config, with moto for AWS and a recorder in the place of SSH."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
import yaml
from botocore.client import BaseClient
from moto.iam.access_control import IAMPolicy, PermissionResult
from ray.autoscaler._private import commands
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_NODE_NAME, TAG_RAY_USER_NODE_TYPE
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller

from garner_ray.execution.ray.machines import autoscaler_machines

pytestmark = pytest.mark.slow

CLUSTER = Path(__file__).parents[2] / "cluster"
ACCOUNT, BUCKET, REGISTRY, REGION = "123456789012", "roads", "registry.invalid", "us-west-2"
RAM_BYTES = 128 << 30


class Machine:
    """Takes the place of `subprocess` for the launcher, and answers as a new machine would. It runs nothing."""

    CalledProcessError = subprocess.CalledProcessError

    def __init__(self):
        self.commands, self.files = [], {}

    def check_call(self, command, **_):
        if command[0] == "rsync":
            self.files[command[-1].partition("/~/")[2]] = Path(command[-2]).read_text()
        else:
            self.commands.append(command[-1])

    def check_output(self, command):
        answers = {
            "command -v docker": "/usr/bin/docker",
            ".State.Running": str(any("docker run" in line for line in self.commands)),
            ".Config.Env": "[]",
            "/proc/meminfo": f"MemAvailable: {RAM_BYTES >> 10} kB",
            # No NVIDIA runtime is registered, so the launcher's own detection finds nothing.
            ".Runtimes": "map[runc:{runc [] <nil>}]",
            "printenv HOME": "/root",
        }
        return next(answer for question, answer in answers.items() if question in command[-1]).encode()

    def place(self, words):
        return next(number for number, line in enumerate(self.commands) if words in line)

    def line(self, words):
        return self.commands[self.place(words)]


class Cloud(NodeProvider):
    """Compute Engine has no emulator. This keeps what the launcher asks of it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tags, self.requests = {}, {}

    def create_node(self, node_config, tags, count):
        name = tags[TAG_RAY_USER_NODE_TYPE]
        self.tags[name], self.requests[name] = dict(tags), node_config

    def non_terminated_nodes(self, tag_filters):
        return [name for name, tags in self.tags.items() if tag_filters.items() <= tags.items()]

    def is_terminated(self, node_id):
        return False

    def node_tags(self, node_id):
        return self.tags[node_id]

    def set_node_tags(self, node_id, tags):
        self.tags[node_id].update(tags)

    def internal_ip(self, node_id):
        return "127.0.0.1"

    external_ip = internal_ip


def filled_in(name, **values):
    text = (CLUSTER / name).read_text().replace("REPLACE-BUCKET", BUCKET).replace("REPLACE-REGISTRY", REGISTRY)
    return yaml.safe_load(text.replace("ami-REPLACE", values.get("image", "")).replace("REPLACE-", "my-"))


def bring_up(config, provider, home, patch):
    """Runs `ray up`, then starts a worker of each type from the files that the head was sent."""
    patch.setattr(commands, "load_or_create_cluster_token", lambda: "test-token")
    machines = {"head": Machine()}
    commands.get_or_create_head_node(
        config, "cluster.yaml", False, False, True, None, False, provider, machines["head"]
    )
    patch.setenv("HOME", str(home / "head"))
    for name, text in machines["head"].files.items():
        (home / "head" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "head" / name).write_text(text)
    on_head = AutoscalingConfig(json.loads(machines["head"].files["ray_bootstrap_config.yaml"]))
    calls, make_call = set(), BaseClient._make_api_call

    def record(client, operation, parameters):
        calls.add(f"{client.meta.service_model.service_name}:{operation}")
        return make_call(client, operation, parameters)

    patch.setattr(BaseClient, "_make_api_call", record)
    for kind in config["available_node_types"].keys() - {"head"}:
        tags = {TAG_RAY_NODE_KIND: "worker", TAG_RAY_USER_NODE_TYPE: kind, TAG_RAY_NODE_NAME: "ray-garner-worker"}
        provider.create_node(on_head.get_cloud_node_config(kind), tags, 1)
        (node,) = provider.non_terminated_nodes(tags)
        machines[kind] = Machine()
        instance = SimpleNamespace(instance_type=kind, cloud_instance_id=node)
        RayInstaller(provider, on_head, machines[kind]).install_ray(instance, "127.0.0.1")
    return SimpleNamespace(config=config, provider=provider, machines=machines, head_calls=calls, home=home / "head")


def use_laptop(home, patch):
    (home / "token").touch(0o600)
    (home / "token").write_text("test-token")
    patch.setenv("HOME", str(home))
    patch.setenv("RAY_AUTH_TOKEN_PATH", str(home / "token"))


@pytest.fixture(scope="module")
def aws(s3_server, tmp_path_factory):
    home = tmp_path_factory.mktemp("aws")
    with pytest.MonkeyPatch.context() as patch:
        use_laptop(home, patch)
        boto3.client("cloudformation", REGION).create_stack(
            StackName="garner",
            TemplateBody=(CLUSTER / "aws-roles.yaml").read_text(),
            Parameters=[{"ParameterKey": "Bucket", "ParameterValue": BUCKET}],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        ec2 = boto3.client("ec2", REGION)
        config = filled_in("aws.yaml", image=ec2.describe_images()["Images"][0]["ImageId"])
        config = commands._bootstrap_config(config, no_config_cache=True)
        provider = _get_node_provider(config["provider"], config["cluster_name"], use_cache=False)
        cluster = bring_up(config, provider, home, patch)
        cluster.instances = {
            provider.node_tags(node)[TAG_RAY_USER_NODE_TYPE]: provider._get_cached_node(node).meta.data
            for node in provider.non_terminated_nodes({})
        }
        provider.terminate_nodes(provider.non_terminated_nodes({TAG_RAY_NODE_KIND: "worker"}))
    return cluster


@pytest.fixture(scope="module")
def gcp(tmp_path_factory):
    home = tmp_path_factory.mktemp("gcp")
    with pytest.MonkeyPatch.context() as patch:
        use_laptop(home, patch)
        (home / ".config/garner").mkdir(parents=True)
        (home / ".config/garner/gcs-hmac-credentials").write_text("[default]\n")
        config = prepare_config(filled_in("gcp.yaml"))
        return bring_up(config, Cloud(config["provider"], config["cluster_name"]), home, patch)


@pytest.fixture(params=["aws", "gcp"])
def cluster(request):
    return request.getfixturevalue(request.param)


def test_every_node_logs_in_before_it_pulls_and_gets_the_store_and_the_token(cluster):
    for machine in cluster.machines.values():
        steps = [machine.place(step) for step in ("docker login", "docker pull", "docker run", "ray stop", "ray start")]
        assert steps == sorted(steps)
        assert f"--password-stdin {REGISTRY})" in machine.line("docker login")
        assert f"docker pull {REGISTRY}/" in machine.line("docker pull")
        assert f"--env GARNER_STORE=s3://{BUCKET}/garner" in machine.line("docker run")
        assert ":/root/.ray/auth_token" in machine.line("docker run")
        assert machine.files[".ray/auth_token"] == cluster.machines["head"].files[".ray/auth_token"]


def test_gpu_nodes_alone_give_their_container_the_gpus(cluster):
    for name, machine in cluster.machines.items():
        has_gpus = "GPU" in cluster.config["available_node_types"][name]["resources"]
        for option in ("--gpus all", "--env NVIDIA_VISIBLE_DEVICES=all", "--ulimit memlock=-1"):
            assert (option in machine.line("docker run")) == has_gpus, name


def test_shared_memory_holds_the_object_store_and_leaves_room_for_nccl(cluster):
    from ray._private.ray_constants import DEFAULT_OBJECT_STORE_MEMORY_PROPORTION

    for machine in cluster.machines.values():
        (shared_bytes,) = re.findall(r"--shm-size=\W*([0-9.]+)b", machine.line("docker run"))
        assert float(shared_bytes) > RAM_BYTES * DEFAULT_OBJECT_STORE_MEMORY_PROPORTION + (1 << 30)


def test_a_job_on_the_head_sees_how_far_the_cluster_may_grow(cluster, monkeypatch):
    monkeypatch.setenv("HOME", str(cluster.home))
    monkeypatch.delenv("GARNER_AUTOSCALER_CONFIG", raising=False)
    assert sum(kind.gpus * kind.count for kind in autoscaler_machines()) == 4


def may(instance, action, resource="*"):
    iam = boto3.client("iam")
    profile = iam.get_instance_profile(InstanceProfileName=instance["IamInstanceProfile"]["Arn"].rpartition("/")[2])
    (role,) = (role["RoleName"] for role in profile["InstanceProfile"]["Roles"])
    documents = [
        iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"]
        for name in iam.list_role_policies(RoleName=role)["PolicyNames"]
    ] + [
        iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId="v1")["PolicyVersion"]["Document"]
        for policy in iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"]
    ]
    # moto gives back a template's inline policy as text, which need not be JSON.
    documents = [yaml.safe_load(document) if isinstance(document, str) else document for document in documents]
    results = [IAMPolicy(json.dumps(document)).is_action_permitted(action, resource) for document in documents]
    return PermissionResult.PERMITTED in results


def test_the_aws_head_may_make_every_call_of_its_autoscaler(aws):
    head = aws.instances["head"]
    assert {"ec2:RunInstances", "ec2:TerminateInstances"} <= aws.head_calls
    assert [call for call in aws.head_calls if not may(head, call)] == []
    for name in aws.instances.keys() - {"head"}:
        profile = aws.instances[name]["IamInstanceProfile"]["Arn"].rpartition("/")[2]
        (role,) = boto3.client("iam").get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]["Roles"]
        assert may(head, "iam:PassRole", role["Arn"])
        assert not may(aws.instances[name], "ec2:RunInstances")
    assert not may(head, "iam:PassRole", f"arn:aws:iam::{ACCOUNT}:role/administrator")


def test_every_aws_node_may_pull_the_image_and_use_its_bucket_alone(aws):
    repository = f"arn:aws:ecr:{REGION}:{ACCOUNT}:repository/{re.search(r'/(.*):', aws.config['docker']['image'])[1]}"
    for instance in aws.instances.values():
        assert may(instance, "ecr:GetAuthorizationToken")
        assert all(may(instance, f"ecr:{action}", repository) for action in ("BatchGetImage", "GetDownloadUrlForLayer"))
        assert may(instance, "s3:ListBucket", f"arn:aws:s3:::{BUCKET}")
        for action in ("s3:GetObject", "s3:PutObject", "s3:DeleteObject"):
            assert may(instance, action, f"arn:aws:s3:::{BUCKET}/garner/nyc")
            assert not may(instance, action, "arn:aws:s3:::another/file")


def test_aws_types_declare_what_their_machines_have_and_share_a_zone(aws):
    for name, kind in filled_in("aws.yaml")["available_node_types"].items():
        wanted = [kind["node_config"]["InstanceType"]]
        (real,) = boto3.client("ec2", REGION).describe_instance_types(InstanceTypes=wanted)["InstanceTypes"]
        assert kind["resources"]["CPU"] == (0 if name == "head" else real["VCpuInfo"]["DefaultVCpus"])
        assert kind["resources"].get("GPU", 0) == sum(gpu["Count"] for gpu in real.get("GpuInfo", {}).get("Gpus", []))
        assert 0.5 < kind["resources"]["memory"] / (real["MemoryInfo"]["SizeInMiB"] << 20) < 0.7
    assert (
        len(
            {
                subnet
                for kind in aws.config["available_node_types"].values()
                for subnet in kind["node_config"]["SubnetIds"]
            }
        )
        == 1
    )


def test_gcp_workers_have_an_account_the_stores_key_and_their_driver(gcp):
    for name in gcp.machines.keys() - {"head"}:
        machine, request = gcp.machines[name], gcp.provider.requests[name]
        assert [account["email"].partition("@")[0] for account in request["serviceAccounts"]] == ["garner-worker"]
        assert machine.files[".aws/credentials"] == "[default]\n"
        assert ":/root/.aws/credentials" in machine.line("docker run")
        if name.startswith("gpu"):
            assert machine.place("until nvidia-smi") < machine.place("docker run")
