from gymnasium import spaces

from support import EAGER, close, make, random_batch


def test_an_encoder_that_the_actor_and_the_critics_share_shrinks_once():
    keys = {"every": 1, "shrink": 0.5, "perturb": 0}
    config = {**EAGER, "lr": 1e-12, "model.share_encoder": True, "extensions": {"reset": keys}}
    config["model.conv_filters"] = [[2, 3, 2]]
    images = spaces.Box(0, 255, (8, 8, 1), "uint8")
    policy = make(config, ["reset"], images, spaces.Box(-1, 1, (1,)), "sac")
    actor, critic = policy.model.trainable_variables, policy.tracked["critic"].trainable_variables
    assert set(map(id, actor)) & set(map(id, critic))
    before = [each.numpy() for each in actor + critic]
    policy.learn_on_batch(random_batch(policy))
    for each, value in zip(actor + critic, before, strict=True):
        close(each.numpy(), 0.5 * value)
