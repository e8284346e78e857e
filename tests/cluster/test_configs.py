"""Each config against the schemas of the programs that would read it."""

import copy
import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from garner_ray.execution.ray.machines import autoscaler_machines

ROOT = Path(__file__).parents[2]


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_launcher_configs(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load(name))
    validate_config(config)
    commands = " ".join(line for key, lines in config.items() if key.endswith("_commands") for line in lines)
    assert "pip install" not in commands
    assert re.findall(r"--dashboard-host=(\S+)", commands) == ["127.0.0.1"]
    assert config["auth_mode"] == "token"
    kinds = config["available_node_types"]
    assert all(kind.get("min_workers", 0) == 0 for kind in kinds.values())
    assert kinds["gpu-v100"]["resources"]["GPU"] == 8


def test_aws_machines_are_valid_ec2_requests():
    import botocore.session
    from botocore.validate import validate_parameters

    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in load("aws.yaml")["available_node_types"].values():
        validate_parameters(kind["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert kind["node_config"]["InstanceType"] in request.members["InstanceType"].enum


def test_the_aws_roles_are_valid_cloudformation():
    from cfnlint.api import lint

    assert lint((ROOT / "cluster/aws-roles.yaml").read_text()) == []


def closed(schema):
    """JSON Schema lets unknown fields pass, where the real services refuse them."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if isinstance(schema.get("$ref"), str):
        return {"$ref": f"#/schemas/{schema['$ref']}"}
    return (
        {"additionalProperties": False} | schema
        if schema.get("type") == "object" and "properties" in schema
        else schema
    )


def test_gcp_machines_are_valid_compute_instances():
    from googleapiclient.discovery_cache import get_static_doc

    schemas = closed(json.loads(get_static_doc("compute", "v1"))["schemas"])
    validator = jsonschema.Draft7Validator({"$ref": "#/schemas/Instance", "schemas": schemas})
    for kind in load("gcp.yaml")["available_node_types"].values():
        validator.validate(kind["node_config"])
        (disk,) = kind["node_config"]["disks"]
        zone = load("gcp.yaml")["provider"]["availability_zone"]
        assert disk["initializeParams"]["diskType"].startswith(f"zones/{zone}/diskTypes/")
    assert not validator.is_valid({"scheduling": {"provisioningModel": "CHEAP"}})


@pytest.fixture(params=["raycluster.yaml", "rayjob.yaml"])
def kuberay(request):
    manifest = load(f"kuberay/{request.param}")
    return manifest, manifest["spec"].get("rayClusterSpec", manifest["spec"])


def test_kuberay_pods_are_valid_kubernetes(kuberay):
    import kubernetes_validate

    _, spec = kuberay
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod"} | group["template"]
        pod["metadata"] = pod.get("metadata", {}) | {"name": "ray"}
        assert kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
    assert (spec["authOptions"]["mode"], spec["headGroupSpec"]["serviceType"]) == ("token", "ClusterIP")
    assert spec["rayVersion"] == ray.__version__


def test_rays_autoscaler_reads_the_kuberay_groups_as_our_jobs_do(kuberay, monkeypatch):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    _, spec = kuberay
    resource = {"metadata": {"name": "garner", "namespace": "default"}, "spec": copy.deepcopy(spec)}
    monkeypatch.setenv("GARNER_AUTOSCALER_CONFIG", json.dumps(_derive_autoscaling_config_from_ray_cr(resource)))
    derived = [kind for kind in autoscaler_machines() if kind.cpus]
    (variable,) = spec["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    monkeypatch.setenv(variable["name"], variable["value"])
    assert autoscaler_machines() == derived
    assert all(group["replicas"] == group["minReplicas"] == 0 for group in spec["workerGroupSpecs"])


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="KUBERAY_CRDS does not name a folder of KubeRay's CRDs")
def test_kuberay_manifests_fit_their_crds(kuberay):
    manifest, _ = kuberay
    crd = yaml.safe_load(Path(os.environ["KUBERAY_CRDS"], f"ray.io_{manifest['kind'].lower()}s.yaml").read_text())
    (version,) = (version for version in crd["spec"]["versions"] if version["name"] == "v1")
    jsonschema.validate(manifest, closed(version["schema"]["openAPIV3Schema"]))


def test_the_image_has_the_pinned_torch_and_one_faiss():
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    assert "torch==2.10.0" in (ROOT / "constraints.txt").read_text().split()
    assert all("--constraint constraints.txt" in line for line in re.findall(r"pip install.*", dockerfile))
    # In one command, or pip would fetch the real faiss-cpu for the package.
    (install,) = re.findall(r"pip install.*", dockerfile)
    assert {"'.[transformers]'", "./cluster/faiss-gpu"} <= set(install.split())
    copied = [name for line in re.findall(r"^COPY (.*)", dockerfile, re.M) for name in line.split()[:-1]]
    assert all((ROOT / name).exists() for name in copied)
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().split())
    assert all(os.access(job, os.X_OK) for job in (ROOT / "jobs").glob("*.py"))


def test_the_image_finds_gkes_driver_and_tracks_training():
    from ray.train.constants import RAY_TRAIN_ENABLE_STATE_TRACKING

    (line,) = re.findall(r"^ENV (.*)", (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", ""), re.M)
    variables = dict(word.split("=") for word in line.split())
    assert variables[RAY_TRAIN_ENABLE_STATE_TRACKING] == "1"
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert {"compute", "video"} <= set(variables["NVIDIA_DRIVER_CAPABILITIES"].split(","))


def launches(config, bundles):
    """The nodes that Ray's autoscaler would add to an empty cluster, and what it could not place."""
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil

    config = AutoscalingConfig(copy.deepcopy(config), skip_content_hash=True)
    assert 0 < config.get_idle_timeout_s() <= 300
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=config.get_node_type_configs(),
            max_num_nodes=config.get_max_num_nodes(),
            resource_requests=ResourceRequestUtil.group_by_count(map(ResourceRequestUtil.make, bundles)),
        )
    )
    return {launch.instance_type: launch.count for launch in reply.to_launch}, reply.infeasible_resource_requests


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "kuberay/raycluster.yaml", "kuberay/rayjob.yaml"])
def test_the_autoscaler_can_feed_eight_gpus_and_boots_none_for_cpu_work(name):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    config, cpu, gpu = load(name), "cpu-spot", "gpu-v100"
    if "spec" in config:
        spec, cpu, gpu = config["spec"].get("rayClusterSpec", config["spec"]), "cpu", "gpu"
        config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})
    else:
        for kind_name, kind in config["available_node_types"].items():
            if "GPU" in kind["resources"]:
                kind["max_workers"] = int(kind_name == gpu)
    decoder, encoder = {"CPU": 1, "memory": 2 << 30}, {"CPU": 1, "GPU": 1, "memory": 4 << 30}
    assert launches(config, []) == ({}, [])
    assert launches(config, [decoder] * 40) == ({cpu: 2}, [])
    added, unplaced = launches(config, [encoder] * 8 + [decoder] * 8 * 32)
    assert (added[gpu], unplaced) == (1, [])
