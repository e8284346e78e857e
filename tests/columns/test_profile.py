from garner_ray.columns.profile import BUILT_IN_KINDS
from garner_ray.stages.inputs.work import KINDS


def test_the_built_in_kinds_are_all_that_the_inputs_stage_computes_but_the_users_columns():
    assert sorted(BUILT_IN_KINDS) == sorted(KINDS.keys() - {"columns"})
