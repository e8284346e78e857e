import pytest

from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity, Machines
from garner_ray.execution.ray.machines import autoscaler_machines


def test_the_gpus_that_may_be_added_count(monkeypatch):
    monkeypatch.setenv("GARNER_AUTOSCALER_CONFIG", "cluster/aws.yaml")
    capacity = Capacity(autoscaler_machines(), use_gpu=True, is_one_machine=False)
    assert str(capacity.trainers(None)) == str(capacity.encoders(None)) == "4 GPU workers"
    with pytest.raises(GarnerError, match="5 GPU workers, but the cluster has room for 4"):
        capacity.trainers(5)


@pytest.mark.parametrize("cpus", [1, 2, 3, 16])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_workers_on_a_laptop_always_fit_and_leave_room_to_decode(cpus, count):
    capacity = Capacity([Machines(cpus, 0)], use_gpu=False, is_one_machine=True)
    assert capacity.trainers(count).cpus * count <= cpus
    assert (
        capacity.encoders(count).cpus * count + capacity.decoders(capacity.encoders(count)).cpus + 0.04 <= cpus
    )  # With four light tasks.
    assert capacity.encoders(count).cpus != capacity.decoders(capacity.encoders(count)).cpus


def test_a_stage_asks_for_the_gpus_that_its_work_can_use():
    capacity = Capacity([Machines(4, 0), Machines(8, 1, count=8)], use_gpu=True, is_one_machine=False)
    assert [capacity.encoders(None, useful).count for useful in (0.1, 3, 100)] == [1, 3, 8]
    assert [capacity.trainers(None, useful).count for useful in (0.1, 3, 100)] == [1, 3, 8]
    assert capacity.trainers(5, useful_gpus=1).count == 5
    assert capacity.cpus_beside(capacity.encoders(2)) == 4 + 2 * 8
