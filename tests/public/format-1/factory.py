import gymnasium


def make(limit):
    return gymnasium.make("CartPole-v1", max_episode_steps=limit)
