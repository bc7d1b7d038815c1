"""Model-based control in one `lax.scan`, which refits a deep ensemble of the dynamics and a booster of the rewards."""

import jax
import jax.numpy as jnp

import jaxens as je

N_EPISODES, N_AGENTS, N_PLANS, HORIZON = 12, 64, 64, 3
GOAL = jnp.array([0.5, -0.3])


def world(rows, drift=0.15, goal=GOAL):
    """From rows of a position and an action, the next position and its reward. The agent cannot see inside."""
    position, action = rows[:, :2], rows[:, 2:]
    moved = jnp.clip(position + 0.3 * action + drift * jnp.sin(3 * position[:, ::-1]), -1, 1)
    return moved, -jnp.linalg.norm(moved - goal[None], axis=1)


def uniform(key, *shape):
    return jax.random.uniform(key, shape, minval=-1)


def plan(key, dynamics, reward, position):
    """The first action of the best of some random plans, with a bonus for where the members disagree."""

    def imagine(positions, actions):
        positions, _, variance = je.uncertainty(dynamics, jnp.hstack([positions, actions]))
        return positions, reward(positions) + jnp.sqrt(variance.sum(1))

    plans = uniform(key, HORIZON, N_PLANS, 2)
    _, rewards = jax.lax.scan(imagine, jnp.tile(position, (N_PLANS, 1)), plans)
    return plans[0, rewards.sum(0).argmax()]


def episode(carry, step):
    dynamics, reward, buffer, positions = carry
    number, key = step
    plan_key, dynamics_key, reward_key = jax.random.split(key, 3)
    actions = jax.vmap(plan, (0, None, None, 0))(jax.random.split(plan_key, N_AGENTS), dynamics, reward, positions)
    rows = jnp.hstack([positions, actions])
    positions, rewards = world(rows)
    report = je.evaluate(dynamics, rows, positions), je.evaluate(reward, positions, rewards), -rewards.mean()

    buffer = jax.tree.map(lambda kept, new: kept.at[number].set(new), buffer, (rows, positions, rewards))
    # The buffer has a fixed shape, and weight 0 masks the part that is still empty.
    is_filled = jnp.repeat(jnp.arange(N_EPISODES) <= number, N_AGENTS)
    all_rows, all_positions, all_rewards = (each.reshape(len(is_filled), *each.shape[2:]) for each in buffer)
    dynamics = je.refit(dynamics_key, dynamics, all_rows, all_positions, weights=is_filled)
    reward = je.refit(reward_key, reward, all_positions, all_rewards, weights=is_filled)
    return (dynamics, reward, buffer, positions), report


# Both models start in a simulator that lacks the drift and has the wrong goal. The booster's splits are chosen here.
keys = jax.random.split(jax.random.key(0), 5)
simulated_rows = uniform(keys[0], 500, 4)
simulated_positions, simulated_rewards = world(simulated_rows, drift=0, goal=-GOAL)
networks = je.deep_ensemble(n_members=4, hidden=(32,), n_epochs=20, learning_rate=0.02, patience=None)
dynamics = je.fit(keys[1], networks, simulated_rows, simulated_positions)
booster = je.gradient_boosting(n_rounds=60, learning_rate=0.2, max_depth=3)
reward = je.fit(keys[2], booster, simulated_positions, simulated_rewards)

buffer = tuple(jnp.zeros((N_EPISODES, N_AGENTS, *shape)) for shape in [(4,), (2,), ()])
steps = jnp.arange(N_EPISODES), jax.random.split(keys[3], N_EPISODES)
_, reports = jax.lax.scan(episode, (dynamics, reward, buffer, uniform(keys[4], N_AGENTS, 2)), steps)
for number, report in enumerate(zip(*reports, strict=True)):
    print("episode {}: dynamics error {:.4f}, reward error {:.4f}, distance {:.2f}".format(number, *report))
