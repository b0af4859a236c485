"""What each reader should give, by plain loops over the game's log. No mask or flag is read."""

from dataclasses import dataclass

import numpy as np

from pipelines.games import ACTIONS, state_numbers
from pipelines.networks import mixed, output
from pipelines.ways import GAMMA, LMBDA, SLICE


def stretches(data, log, game, way):
    """The batch as lists of consecutive steps, each step with its place in the flattened batch."""
    numbers = state_numbers(data[game.key("observation")]).reshape(data.numel(), -1).amax(-1)
    width = SLICE if way.is_sliced else 1 if way.is_shuffled else data.shape[-1]
    found, previous = [], None
    for place, number in enumerate(numbers.tolist()):
        step, previous = log.get(number), previous if place % width else None
        if step is None or step is previous:  # padding is blank, or repeats a slice's last step
            continue
        if previous is None or step.before is not previous:
            found.append([])
        found[-1].append((place, step))
        previous = step
    return found


@dataclass
class Truth:
    """The values and returns of one source's steps."""

    source: object
    is_recurrent: bool
    has_rows: bool = False  # a flat batch may be shuffled, so its one-step targets see no further

    def head(self, name, step, agent, is_next=False):
        seen = [step.next_views[agent]] if is_next else []
        while step is not None and agent in step.views:
            seen, step = [step.views[agent], *seen], step.before
        return output(name, tuple(tuple(x.observation) for x in seen), self.is_recurrent)

    def legal(self, step, agent, is_next):
        if is_next and agent in step.out_of_time and self.source.game.allows_all_at_time_limit:
            return np.ones(ACTIONS, bool)
        return (step.next_views if is_next else step.views)[agent].legal

    def state_value(self, step, agent, is_next=False):
        return self.head("value", step, agent, is_next).item()

    def best_q(self, step, agent, is_next=False):
        return self.head("q", step, agent, is_next)[self.legal(step, agent, is_next)].max()

    def log_probs(self, step, agent, is_next=False):
        """Of the legal actions."""
        logits = self.head("logits", step, agent, is_next)[self.legal(step, agent, is_next)]
        return logits - np.log(np.exp(logits).sum())

    def soft_value(self, step, agent, is_next=False):
        q = np.minimum(*(self.head(name, step, agent, is_next) for name in ("q", "second_q")))
        log_probs = self.log_probs(step, agent, is_next)
        return np.exp(log_probs) @ (q[self.legal(step, agent, is_next)] - log_probs)

    def survivors(self, steps, sees_following=False):
        """Those who have a value after the last of `steps`.

        One who joined since the first is masked there. So it counts only if the batch shows the
        following step, or if nobody else is left.
        """
        step, source = steps[-1], self.source
        if step.dying and source.game.terminates_team_at_first_death and source.has_team_flags:
            return []
        there = [agent for agent in step.next_views if agent not in step.dying]
        if sees_following and source.has_team_reward:
            return [agent for agent in there if agent not in step.out_of_time]
        return [agent for agent in there if agent in steps[0].views] or there

    def reward(self, step, agent):
        return sum(step.rewards.values()) if self.source.has_team_reward else step.rewards[agent]

    def worth(self, value, step, agent, survivors=None):
        """An agent's value; if it is absent, its team's mean under the team's reward, or else 0.

        Given the `survivors`, it is that of the next state.
        """
        is_next, there = survivors is not None, list(step.views) if survivors is None else survivors
        if agent in there:
            return value(step, agent, is_next)
        if there and self.source.has_team_reward:
            return np.mean([value(step, other, is_next) for other in there])
        return 0.0

    def ahead(self, stretch, start, agent):
        """The steps from `start` whose rewards belong to the agent's return."""
        steps = []
        for _, step in stretch[start:]:
            steps.append(step)
            if agent in step.dying | step.out_of_time and not self.source.has_team_reward:
                break
        return steps

    def lambda_return(self, steps, agent, lmbda):
        total = self.worth(self.state_value, steps[0], agent)
        for k, step in enumerate(steps):
            there = self.survivors([step], sees_following=step is not steps[-1])
            later = GAMMA * self.worth(self.state_value, step, agent, there)
            error = self.reward(step, agent) + later - self.worth(self.state_value, step, agent)
            total += (GAMMA * lmbda) ** k * error
        return total

    def n_step_return(self, steps, agent, last_value):
        rewards = sum(GAMMA**k * self.reward(step, agent) for k, step in enumerate(steps))
        return rewards + GAMMA ** len(steps) * last_value

    def bootstrapped(self, value, steps, agent, sees_following=False):
        last_value = self.worth(value, steps[-1], agent, self.survivors(steps, sees_following))
        return self.n_step_return(steps, agent, last_value)

    def acts(self, found, horizon=None):
        """For each action that was taken: its place, its agent, and the steps from it on."""
        for stretch in found:
            for start, (place, step) in enumerate(stretch):
                for agent in step.views:
                    yield place, agent, self.ahead(stretch, start, agent)[:horizon]

    def chosen(self, head, step, agent):
        return self.head(head, step, agent)[step.actions[agent]]


def smooth_l1(error):
    return error**2 / 2 if abs(error) < 1 else abs(error) - 0.5


def means(rows):
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def lambda_returns(truth, found, n_steps):
    return {(at, i): truth.lambda_return(steps, i, LMBDA) for at, i, steps in truth.acts(found)}


def td0(truth, found, n_steps):
    return {
        (at, i): truth.bootstrapped(
            truth.state_value, steps[:n_steps], i, truth.has_rows and len(steps) > n_steps
        )
        for at, i, steps in truth.acts(found)
    }


def ppo(truth, found, n_steps, whole=None):
    """The policy is the one that collected, so each ratio is 1.

    With `whole`, the advantages are taken on those stretches, before `found` was drawn from them.
    """
    acts = truth.acts(whole or found)
    returns = {(steps[0], i): truth.lambda_return(steps, i, LMBDA) for _, i, steps in acts}
    rows = []
    for _, agent, steps in truth.acts(found):
        target = returns[steps[0], agent] if whole else truth.lambda_return(steps, agent, LMBDA)
        advantage = target - truth.state_value(steps[0], agent)
        log_probs = truth.log_probs(steps[0], agent)
        row = {"loss_objective": -advantage, "loss_critic": smooth_l1(advantage)}
        rows.append(row | {"entropy": -np.exp(log_probs) @ log_probs})
    return means(rows)


def dqn(truth, found, n_steps):
    errors = [
        truth.chosen("q", steps[0], agent) - truth.bootstrapped(truth.best_q, steps, agent)
        for _, agent, steps in truth.acts(found, n_steps)
    ]
    return {"loss": np.mean(np.square(errors))}


def sac(truth, found, n_steps):
    rows = []
    for _, agent, steps in truth.acts(found, n_steps):
        target = truth.bootstrapped(truth.soft_value, steps, agent)
        errors = [truth.chosen(head, steps[0], agent) - target for head in ("q", "second_q")]
        row = {"loss_qvalue": sum(map(smooth_l1, errors))}
        rows.append(row | {"loss_actor": -truth.soft_value(steps[0], agent)})
    return means(rows)


def qmix(truth, found, n_steps):
    errors = []
    for steps in {place: steps for place, _, steps in truth.acts(found, n_steps)}.values():
        first, last = steps[0], steps[-1]
        chosen = mixed({i: truth.chosen("q", first, i) for i in first.views}, first.state)
        best = {i: truth.best_q(last, i, is_next=True) for i in truth.survivors(steps)}
        later = mixed(best, last.next_state) if best else 0
        errors.append(chosen - truth.n_step_return(steps, None, later))
    return {"loss": np.mean(np.square(errors))}
