"""Which keys resuming compares."""

import json

import pytest

from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.schema.section import Neutral
from mindspeed_rl_port.errors import show
from mindspeed_rl_port.run.identity import differences, maths_keys
from tests.support.paths import FIXTURES


class WithNewKeys(RLConfig):
    bonus: float = 0.0
    verbose: Neutral[bool] = False


def identity_of(config):
    settings = {key.place: show(key.value) for key in maths_keys(config)}
    return {"settings": {"megatron_training.stage": config.algorithm, **settings}, "digests": {}}


@pytest.mark.parametrize("algorithm", ["dpo", "ppo"])
def test_every_key_that_the_first_release_compared_is_still_compared(algorithm):
    stored = json.loads(
        (FIXTURES / f"format_1/{algorithm}/checkpoints/iter_0000002/trainer.json").read_text()
    )
    keys = {place for place in stored["state"]["identity"]["settings"] if "." in place}
    assert keys <= identity_of(load_config(algorithm, FIXTURES / "format_1"))["settings"].keys()


def test_a_new_key_is_guarded_unless_it_is_marked_even_against_a_run_from_before_it():
    old = config_from_dict({})
    earlier = identity_of(old)

    def changes(**keys):
        config = old.replace(rl=WithNewKeys.model_construct(**dict(old.rl), **keys), stated=keys)
        return differences(earlier, identity_of(config), config)

    assert changes() == changes(verbose=True) == []
    assert changes(bonus=0.5) == ["rl_config.bonus: 0.0 -> 0.5"]


def test_a_new_key_whose_default_follows_other_keys_is_no_change_while_it_is_unset():
    def changes(**generate):
        config = config_from_dict({"megatron_training": {"bf16": False}, "generate_config": generate})
        earlier = identity_of(config)
        del earlier["settings"]["generate_config.dtype"]
        return differences(earlier, identity_of(config), config)

    assert changes() == []
    assert changes(dtype="float16") == ["generate_config.dtype: bfloat16 -> float16"]


def test_a_new_key_is_a_change_under_mindspeeds_name_too():
    earlier = identity_of(config_from_dict({}))
    del earlier["settings"]["rl_config.max_staleness"]
    config = config_from_dict({"rl_config": {"partial_rollout_max_split": 3}})
    assert "rl_config.max_staleness: 0 -> 2" in differences(earlier, identity_of(config), config)


def test_a_layout_a_frozen_roles_optimizer_and_another_algorithms_keys_may_change():
    earlier = identity_of(config_from_dict({}))
    config = config_from_dict(
        {
            "actor_config": {"tensor_model_parallel_size": 2, "use_distributed_optimizer": True, "lr": 0.5},
            "ref_config": {"lr": 0.25, "hidden_dropout": 0.5},
            "rl_config": {"beta": 3},
        }
    )
    assert differences(earlier, identity_of(config), config) == ["actor_config.lr: 1e-06 -> 0.5"]
