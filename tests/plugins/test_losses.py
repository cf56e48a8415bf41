"""Each algorithm's loss against NumPy, from the networks' outputs alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
import support
from hookrl import HookRLError
from support import RAW, close, plugin, random_batch

ROWS = np.arange(6)
UNIT = spaces.Box(-1, 1, (1,))


def make(config=None, *more, algorithm, **keywords):
    """As in the papers: with no scaling, no layer normalisation, and a temperature of 1."""
    papers = {"initial_alpha": 1, "target_entropy_per_dim": -1}
    keys = hookrl.get_policy(algorithm).algorithm.Config()
    config = {key: papers[key] for key in papers if key in keys} | RAW | (config or {})
    config["model.fcnet_use_layernorm"] = algorithm == "pqn"
    return support.make(config, *more, algorithm=algorithm, **keywords)


def prepared(algorithm, config=None, hooks=(), actions=None):
    """A policy whose every network has its own random weights, and a batch for it."""
    config = {"gamma": 0.9, "execution": "eager", **(config or {})}
    policy = make(config, hooks, algorithm=algorithm, actions=actions or spaces.Discrete(3))
    rng = np.random.default_rng(0)
    weights = policy.get_weights()
    policy.set_weights({name: rng.normal(0, 0.2, w.shape) for name, w in weights.items()})
    batch = random_batch(policy)
    return policy, batch, 0.9 * ~batch["terminateds"]


def stats(policy, batch):
    return policy.compute_gradients(batch)[1]["learner_stats"]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def huber(x):
    return np.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5)


@pytest.mark.parametrize("double_q", [False, True])
def test_dueling_dqn_with_importance_weights(double_q):
    policy, batch, discounts = prepared("dqn", {"double_q": double_q})

    def q(model, obs):
        kernel, bias, a_kernel, a_bias, v_kernel, v_bias = model.get_weights()
        features = np.maximum(obs @ kernel + bias, 0)
        advantages = features @ a_kernel + a_bias
        return features @ v_kernel + v_bias + advantages - advantages.mean(1, keepdims=True)

    online, target = (q(model, batch["new_obs"]) for model in (policy.model, policy.target_model))
    assert (online.argmax(1) != target.argmax(1)).any()
    goal = batch["rewards"] + discounts * target[ROWS, (online if double_q else target).argmax(1)]
    errors = q(policy.model, batch["obs"])[ROWS, batch["actions"]] - goal
    close(stats(policy, {**batch, "weights": ROWS})["loss"], np.mean(ROWS * huber(errors)))


def test_c51_against_the_papers_projection():
    config = {"num_atoms": 5, "v_min": -2, "v_max": 2, "double_q": False}
    policy, batch, discounts = prepared("dqn", config)
    z = np.arange(-2.0, 3.0)
    following = softmax(policy.target_model(batch["new_obs"])["atom_logits"].numpy())
    following = following[ROWS, (following @ z).argmax(1)]
    projected = np.zeros((6, 6))
    for row in ROWS:
        for atom, mass in zip(z, following[row], strict=True):
            place = np.clip(batch["rewards"][row] + discounts[row] * atom, -2, 2) + 2
            below = int(place)
            projected[row, below] += mass * (below + 1 - place)
            projected[row, below + 1] += mass * (place - below)
    now = softmax(policy.model(batch["obs"])["atom_logits"].numpy())[ROWS, batch["actions"]]
    close(stats(policy, batch)["loss"], -np.mean(np.sum(projected[:, :5] * np.log(now), 1)))


def test_noisy_nets_are_noisy_only_while_exploring():
    policy, batch, _ = prepared("dqn", {"noisy": True})
    for explore in (True, False):
        one, two = (policy.compute_actions(batch["obs"], explore=explore)[2] for _ in range(2))
        assert (one["q_values"] != two["q_values"]).all() == explore


@pytest.mark.parametrize("atoms", [1, 5])
def test_the_target_network_of_noisy_nets_draws_its_own_noise(atoms):
    policy, batch, discounts = prepared("dqn", {"noisy": True, "num_atoms": atoms})
    for layer in (policy.model.heads[0].advantages, policy.model.heads[0].value):
        layer.sigma.assign(0 * layer.sigma)
    one, two = (policy.compute_gradients(batch)[1]["td_error"] for _ in range(2))
    assert (one != two).tolist() == (discounts != 0).tolist()


def test_pqn():
    policy, batch, discounts = prepared("pqn", {"lambda_": 0.6})
    best, returns = policy.model(batch["new_obs"]).numpy().max(1), np.zeros(7)
    # The λ-return assumes that each step starts where the last one ended.
    batch["obs"][[1, 2, 4, 5]] = batch["new_obs"][[0, 1, 3, 4]]
    for t in reversed(ROWS):
        returns[t] = batch["rewards"][t] + discounts[t] * (0.4 * best[t] + 0.6 * returns[t + 1])
    errors = policy.model(batch["obs"]).numpy()[ROWS, batch["actions"]] - returns[:6]
    close(stats(policy, policy.postprocess_trajectory(batch))["loss"], np.mean(errors**2) / 2)


def gradient_terms(policy, batch, discounts):
    now, following = policy.model(batch["obs"]), policy.model(batch["new_obs"])
    values, probs = now["values"].numpy()[:, 0], softmax(now["action_dist_inputs"].numpy())
    deltas = batch["rewards"] + discounts * following["values"].numpy()[:, 0] - values
    advantages = np.zeros(7)
    for t in reversed(ROWS):
        advantages[t] = deltas[t] + 0.95 * discounts[t] * advantages[t + 1]
    entropy = -np.sum(probs * np.log(probs), 1)
    return values, advantages[:6], np.log(probs[ROWS, batch["actions"]]), entropy


def test_a2c():
    policy, batch, discounts = prepared("a2c", {"entropy_coeff": 0.1, "vf_loss_coeff": 0.3})
    _, advantages, logp, entropy = gradient_terms(policy, batch, discounts)
    expected = np.mean(-logp * advantages + 0.3 * advantages**2 - 0.1 * entropy)
    close(stats(policy, policy.postprocess_trajectory(batch))["loss"], expected)


def test_ppo():
    policy, batch, discounts = prepared("ppo", {"vf_clip_param": 0.1, "entropy_coeff": 0.1})
    values, advantages, logp, entropy = gradient_terms(policy, batch, discounts)
    batch = policy.postprocess_trajectory(batch)
    ratio, old = np.array([0.5, 0.9, 1.5, 1.5, 1.1, 0.5]), values + np.array([1, -1, 0.05] * 2)
    batch.update(action_logp=logp - np.log(ratio), vf_preds=old)
    scaled = (advantages - advantages.mean()) / advantages.std()
    gain = np.minimum(ratio * scaled, np.clip(ratio, 0.8, 1.2) * scaled)
    held = old + np.clip(values - old, -0.1, 0.1)
    errors = np.maximum(advantages**2, (held - values - advantages) ** 2)
    result = stats(policy, batch)
    close(result["loss"], np.mean(-gain + 0.5 * errors - 0.1 * entropy))
    close([result["kl"], result["clip_fraction"]], [np.mean(ratio - 1 - np.log(ratio)), 4 / 6])


def test_the_advantages_hook_and_a_model_without_a_value_head():
    def make_model(policy):
        return policy.build_model()

    own = plugin(advantages=lambda values: (values * 0 + 7, values * 0 - 1), make_model=make_model)
    policy, batch, _ = prepared("a2c", hooks=[own])
    batch = policy.postprocess_trajectory(batch)
    close([batch["advantages"], batch["value_targets"]], [[7] * 6, [-1] * 6])
    close(batch["vf_preds"], policy.tracked["critic"](batch["obs"])["values"][:, 0])
    assert len(policy.compute_gradients(batch)[0]) == 8


def critics(policy, name, obs, actions=None):
    inputs = obs if actions is None else {"obs": obs, "actions": np.float32(actions)}
    return np.squeeze([head.numpy() for head in policy.tracked[name](inputs).values()])


def fixed_noise(monkeypatch, module, noise=3.0):
    monkeypatch.setattr(f"{module}.random_normal", lambda shape, seed: tf.fill(shape, noise))


def test_continuous_sac(monkeypatch):
    fixed_noise(monkeypatch, "hookrl.core.models.distributions")
    policy, batch, discounts = prepared("sac", actions=UNIT)
    log_alpha = policy.tracked["log_alpha"].numpy()

    def soft(name, obs):
        mean, log_std = policy.model(obs).numpy().astype(float).T
        raw = mean + 3 * np.exp(log_std)
        logp = -4.5 - log_std - np.log(2 * np.pi) / 2 + 2 * np.log(np.cosh(raw))
        return critics(policy, name, obs, np.tanh(raw)[:, None]).min(0) - np.exp(
            log_alpha
        ) * logp, logp

    goal = batch["rewards"] + discounts * soft("target_critic", batch["new_obs"])[0]
    errors = critics(policy, "critic", batch["obs"], batch["actions"]) - goal
    value, logp = soft("critic", batch["obs"])
    result = stats(policy, batch)
    close([result["loss"], result["actor_loss"]], [np.sum(errors**2) / 12, -value.mean()])
    close(result["temperature_loss"], log_alpha * np.mean(-logp + 1))


def test_discrete_sac():
    policy, batch, discounts = prepared("sac")
    log_alpha = policy.tracked["log_alpha"].numpy()

    def soft(name, obs):
        probs = softmax(policy.model(obs).numpy())
        entropy = -np.sum(probs * np.log(probs), 1)
        return np.sum(probs * critics(policy, name, obs).min(0), 1) + np.exp(
            log_alpha
        ) * entropy, entropy

    goal = batch["rewards"] + discounts * soft("target_critic", batch["new_obs"])[0]
    errors = critics(policy, "critic", batch["obs"])[:, ROWS, batch["actions"]] - goal
    value, entropy = soft("critic", batch["obs"])
    result = stats(policy, batch)
    close([result["loss"], result["actor_loss"]], [np.sum(errors**2) / 12, -value.mean()])
    close(result["temperature_loss"], log_alpha * np.mean(entropy - np.log(3) / 2))


@pytest.mark.parametrize(("algorithm", "noise", "count"), [("td3", 0.5, 2), ("ddpg", 0, 1)])
def test_td3_and_ddpg(algorithm, noise, count, monkeypatch):
    fixed_noise(monkeypatch, "hookrl.plugins.td3")  # 3 × 0.2, clipped to 0.5
    policy, batch, discounts = prepared(algorithm, actions=UNIT)

    def q(*arguments):
        return critics(policy, *arguments).reshape(count, 6)

    following = np.clip(np.tanh(policy.target_model(batch["new_obs"])) + noise, -1, 1)
    goal = batch["rewards"] + discounts * q("target_critic", batch["new_obs"], following).min(0)
    errors = q("critic", batch["obs"], batch["actions"]) - goal
    own = q("critic", batch["obs"], np.tanh(policy.model(batch["obs"])))[0]
    result = stats(policy, batch)
    close([result["loss"], result["actor_loss"]], [np.sum(errors**2) / 12, -own.mean()])


def fixed_policy(actions, **more):
    """Hooks under which the policy's action is tanh(0) = 0, with log π = −½ log 2π."""
    head = keras.layers.Dense(actions, kernel_initializer="zeros")
    return plugin(make_model=lambda: keras.Sequential([keras.Input([2]), head]), **more)


def constant_critics(**values):
    def make_critic(policy):
        heads = {
            name: keras.layers.Dense(
                len(row),
                kernel_initializer="zeros",
                bias_initializer=keras.initializers.Constant(np.float32(row)),
            )
            for name, row in values.items()
        }
        return policy.build_model(heads, with_actions=True, role="critic")

    return make_critic


ONE_STEP = {"obs": [[0, 0]], "actions": [[0]], "new_obs": [[0, 0]], "terminateds": [False]}
LOGP = -np.log(2 * np.pi) / 2


def test_tqc_by_hand(monkeypatch):
    fixed_noise(monkeypatch, "hookrl.core.models.distributions", 0.0)
    hooks = [fixed_policy(2, make_critic=constant_critics(q1=[0, 8], q2=[2, 6]))]
    config = {"gamma": 0.5, "num_quantiles": 2, "dropped_quantiles": 1, "execution": "eager"}
    policy = make(config, hooks, algorithm="tqc", actions=UNIT)
    # The reward cancels the entropy bonus. Of 0, 2, 6 and 8, the atoms ½·0 and ½·2 are kept.
    result = stats(policy, {**ONE_STEP, "rewards": [0.5 * LOGP]})
    # The levels are ¼ and ¾. Atoms 0 and 1 against quantile
    #   0: 0 + ¼·0.5;   8: ¼·(7.5 + 6.5);   2: ¾·(1.5 + 0.5);   6: ¼·(5.5 + 4.5).
    close(result["loss"], (0.125 + 3.5 + 1.5 + 2.5) / 8)
    # The actor sees the mean of all quantiles, with none dropped.
    close(result["actor_loss"], LOGP - 4)


def test_tqc_fits_quantiles_and_not_expectiles_where_errors_are_below_the_returns_scale():
    def loss(quantile):
        hooks = [fixed_policy(2, make_critic=constant_critics(q1=[quantile], q2=[quantile]))]
        config = {"num_quantiles": 1, "dropped_quantiles": 0}
        config |= {"observation_filter": "NoFilter", "execution": "eager"}
        policy = support.make(config, hooks, algorithm="tqc", actions=UNIT)
        steps = {name: 4 * column for name, column in ONE_STEP.items()}
        steps |= {"terminateds": 4 * [True], "rewards": [0, 0, 0, 100]}
        return stats(policy, steps)["loss"]

    # The median is 0, and the mean 25.
    assert loss(0) < loss(10) < loss(25)


def test_crossq_normalises_both_ends_of_the_steps_together(monkeypatch):
    fixed_noise(monkeypatch, "hookrl.core.models.distributions", 0.0)
    config = {"gamma": 0.5, "critic_hiddens": [], "execution": "eager"}
    policy = make(config, [fixed_policy(2)], algorithm="crossq", actions=UNIT)
    assert "target_critic" not in policy.tracked
    for head, slope in zip(policy.tracked["critic"].heads, (1, 2), strict=True):
        head.layers[1].set_weights([np.array([[slope], [0], [0]]), np.zeros(1)])
    step = {**ONE_STEP, "obs": [[3, 0]], "new_obs": [[7, 0]], "rewards": [0.5 * LOGP]}
    result = policy.learn_on_batch(step)["learner_stats"]
    # Together, 3 and 7 become ∓z. So Q = (−z, −2z), and the target is ½ · min(z, 2z).
    z = 2 / np.sqrt(4 + 1e-3)
    close(result["loss"], 0.5 * ((1.5 * z) ** 2 + (2.5 * z) ** 2))
    # Only that pass moved the running mean, a hundredth of the way to 5.
    close(policy.tracked["critic"].heads[0].layers[0].mean, [0.05, 0, 0])


@pytest.mark.parametrize("actions", [UNIT, spaces.Discrete(3)])
def test_iql(actions):
    config = {"expectile": 0.8, "beta": 20.0, "max_weight": 2.0}
    policy, batch, discounts = prepared("iql", config, actions=actions)

    def q(name):
        if actions is UNIT:
            return critics(policy, name, batch["obs"], batch["actions"])
        return critics(policy, name, batch["obs"])[:, ROWS, batch["actions"]]

    def v(obs):
        return critics(policy, "value", obs)

    # Shift V, so that advantages of both signs occur.
    bias = policy.tracked["value"].weights[-1]
    bias.assign_add([np.median(q("target_critic").min(0) - v(batch["obs"]))])
    advantages = q("target_critic").min(0) - v(batch["obs"])
    weights = np.exp(20 * advantages)
    assert weights.min() < 1 and weights.max() > 2
    logp = policy.compute_log_likelihoods(batch["actions"], batch["obs"])
    errors = q("critic") - (batch["rewards"] + discounts * v(batch["new_obs"]))
    result = stats(policy, batch)
    close(result["loss"], np.sum(errors**2) / 12)
    close(result["value_loss"], np.mean(np.where(advantages > 0, 0.8, 0.2) * advantages**2), 1e-7)
    close(result["actor_loss"], -np.mean(np.minimum(weights, 2) * logp))


def test_any_number_of_critics_and_a_loss_of_their_own(monkeypatch):
    fixed_noise(monkeypatch, "hookrl.core.models.distributions", 0.0)
    three = constant_critics(a=[4], b=[2], c=[3])
    config, step = {"gamma": 0.5, "execution": "eager"}, {**ONE_STEP, "rewards": [0.5 * LOGP]}
    policy = make(config, [fixed_policy(2, make_critic=three)], algorithm="sac", actions=UNIT)
    close(stats(policy, step)["loss"], 0.5 * (3**2 + 1**2 + 2**2))  # The target is ½ · 2.

    def critic_loss():
        return 10 * (yield)

    def soft_value():
        value, entropy = yield
        return value + 2, entropy

    wrappers = plugin(wrapper=True, critic_loss=critic_loss, soft_value=soft_value)
    hooks = [fixed_policy(2, make_critic=three), wrappers]
    result = stats(make(config, hooks, algorithm="sac", actions=UNIT), step)
    close([result["loss"], result["actor_loss"]], [5 * (2**2 + 0 + 1**2), LOGP - 4])


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        (
            "dqn",
            UNIT,
            "dqn needs Discrete actions.*that fit: a2c, bc, crossq, ddpg, .*ppo, .*sac, simba, td3",
        ),
        ("td3", spaces.Discrete(2), "td3 needs Box actions.*that fit: a2c, .*dqn"),
        ("sac", spaces.Box(0, np.inf, (1,)), "finite bounds"),
    ],
)
def test_a_wrong_pairing_is_refused(algorithm, actions, message):
    with pytest.raises(HookRLError, match=message):
        make(algorithm=algorithm, actions=actions)


def test_impala_corrects_for_the_policy_that_acted():
    def make_model():
        obs = keras.Input([2])
        logits = keras.layers.Dense(2, kernel_initializer="zeros")(obs)
        return keras.Model(obs, {"action_dist_inputs": logits, "values": obs[:, :1]})

    config = {"gamma": 0.5, "lambda_": 0.5, "vtrace_clip_pg_rho_threshold": 1.5}
    policy = make(config, [plugin(make_model=make_model)], algorithm="impala")
    episode = {
        "obs": [[1, 0], [2, 0]],
        "new_obs": [[2, 0], [9, 0]],
        "actions": [0, 1],
        "action_logp": np.log([0.25, 1.0]),
        "rewards": [1, 6],
        "terminateds": [False, True],
    }
    batch = policy.postprocess_trajectory(episode)
    # π is 1/2, so ρ = (2, 0.5). δ = (1 + 0.5·2 − 1, 6 − 2) = (1, 4).
    # v₁ − V₁ = 0.5·4 = 2, and v₀ − V₀ = min(ρ₀, 1)·1 + γ·λ·min(ρ₀, 1)·2 = 1.5.
    close(batch["value_targets"], [1 + 1.5, 2 + 2])
    close(batch["advantages"], [1.5 * (1 + 0.5 * 0.5 * 2), 0.5 * 4])


@pytest.mark.parametrize(
    ("is_scaled", "size", "expected"), [(True, 3, 1), (True, 0.02, 0.2), (False, 0.02, 1)]
)
def test_advantages_that_are_tiny_beside_the_returns_are_not_blown_up(is_scaled, size, expected):
    def stats_fn(policy, train_batch):
        return {"largest": tf.reduce_max(train_batch["advantages"]), "unit": policy.return_scale}

    config = {"execution": "eager", "normalize_rewards": is_scaled}
    policy = make(config, [plugin(stats_fn=stats_fn)], algorithm="ppo")
    batch = {**random_batch(policy), "rewards": np.zeros(6), "action_logp": np.zeros(6)}
    batch |= {"advantages": 5 + size * (-1.0) ** ROWS, "value_targets": np.zeros(6)}
    found = stats(policy, batch)
    close([found["largest"], found["unit"]], [expected, 1], atol=1e-4)


def test_simba_keeps_to_the_sphere_and_learns_a_bell_curve_around_the_target():
    sizes = {"critic_width": 4, "actor_width": 4, "num_atoms": 5, "v_max": 2, "lr": 0.1}
    hooks = [plugin(td_target=lambda train_batch: train_batch["rewards"])]
    config = {**sizes, "model.fcnet_hiddens": [], "twin_q": False}
    policy, batch, _ = prepared("simba", config, hooks, UNIT)
    (network,) = policy.tracked["critic"].heads

    def unit(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    (block,), (first, gain, last) = network.blocks, network.head
    x = unit(np.hstack([batch["obs"], batch["actions"], np.full((6, 1), 3.0)]))
    h = unit(x @ network.embedding.kernel.numpy() * network.scaler.gain.numpy())
    hidden = np.maximum(h @ block.up.kernel.numpy() * block.scaler.gain.numpy(), 0)
    # The share starts at 1 / (blocks + 1), from a weight of 1 / √width: here they are equal.
    h = unit(h + block.share.gain.numpy() * (unit(hidden @ block.down.kernel.numpy()) - h))
    logits = (h @ first.kernel.numpy() * gain.gain.numpy()) @ last.kernel.numpy()
    p, atoms = softmax(logits + network.bias.numpy()), np.arange(-2, 3)
    wanted = softmax(-0.5 * ((atoms - batch["rewards"][:, None]) / 0.75) ** 2)
    found = policy.learn_on_batch(batch)["learner_stats"]
    close([found["loss"], found["mean_q"]], [-(wanted * np.log(p)).sum() / 6, (p @ atoms).mean()])
    for layer in (network.embedding, block.up, block.down, first, last):
        close(np.linalg.norm(layer.kernel.numpy(), axis=0), 1)
    with pytest.raises(HookRLError, match="set v_max above"):
        prepared("simba")


def test_simba_trusts_its_critics_mean_until_it_has_learnt_from_a_terminated_step():
    hooks = [
        plugin(
            critic_values=lambda train_batch: train_batch["actions"] * 0 + [1.0, 4.0],
            stats_fn=lambda policy, train_batch: {
                "target": tf.reduce_mean(policy.hook.td_target(train_batch=train_batch))
            },
        )
    ]
    config = {"critic_width": 4, "actor_width": 4, "num_atoms": 5, "v_max": 2, "gamma": 0.9}
    config |= {"initial_alpha": 1e-9, "execution": "eager"}
    policy = make(config, hooks, algorithm="simba", actions=UNIT)
    endless = {**random_batch(policy), "rewards": np.zeros(6), "terminateds": ROWS < 0}
    for learnt_from, trusted in (
        (endless, 2.5),
        ({**endless, "terminateds": ROWS == 3}, 1),
        (endless, 1),
    ):
        policy.learn_on_batch(learnt_from)
        close(stats(policy, endless)["target"], 0.9 * trusted)
