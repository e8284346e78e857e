import time

import pytest

from garner_ray.errors import GarnerError


@pytest.mark.usefixtures("ray_session")
def test_one_workers_error_frees_the_machines_of_those_that_wait_for_it():
    import ray
    import torch

    from garner_ray.execution.capacity import Workers
    from garner_ray.execution.ray.training import run_group

    def work(rank, device, report):
        if rank == 1:
            raise GarnerError("Out of memory")
        torch.distributed.all_reduce(torch.zeros(1))

    def groups_left():
        groups = ray.util.placement_group_table().items()
        return [key for key, group in groups if key not in earlier and group["state"] != "REMOVED"]

    earlier = set(ray.util.placement_group_table())
    with pytest.raises(GarnerError, match="Out of memory"):
        run_group("test", work, Workers(2, 0.5, 1), embedded=True, report=lambda *_: None)
    # Between its two attempts, Ray Train holds nothing for a moment.
    deadline, free_for = time.monotonic() + 300, 0
    while free_for < 5 and time.monotonic() < deadline:
        free_for = 0 if groups_left() else free_for + 1
        time.sleep(1)
    assert not groups_left()
    assert len(set(ray.util.placement_group_table()) - earlier) <= 2
