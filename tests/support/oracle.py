"""The method again, in exact fractions and plain loops. It shares no code with the product."""

import math
from fractions import Fraction


def is_valid(reward):
    return reward is not None and math.isfinite(reward)


class Oracle:
    def __init__(self, n, warmup=1, mastery_filter="zero", soft=0, kl_gamma=0, reward_range=(0, 1)):
        self.n, self.warmup, self.filter, self.soft, self.kl_gamma = n, warmup, mastery_filter, soft, Fraction(kl_gamma)
        self.low, self.high = map(Fraction, reward_range)
        self.mu, self.mu0, self.visits = {}, {}, {}

    def mastered(self, key):
        return key in self.mu and self.mu[key] > Fraction(self.n - 1, self.n) + Fraction(1, 10**9)

    def step(self, rollouts):
        """Takes (key, reward) pairs. Returns advantage(key, reward, kl_penalty) for this step."""
        groups, rules = {}, {}
        for key, reward in rollouts:
            if is_valid(reward):
                groups.setdefault(key, []).append(Fraction(reward))
        for key, rewards in groups.items():
            rules[key] = self._visit(key, rewards)

        def advantage(key, reward, penalty=0):
            if not is_valid(reward):
                return 0.0
            baseline, factor, kl_factor = rules[key]
            return float(Fraction(reward) - kl_factor * Fraction(penalty) - baseline) * factor

        return advantage

    def _visit(self, key, rewards):
        n, span = self.n, self.high - self.low
        m = sum(min(max((reward - self.low) / span, 0), 1) for reward in rewards) / Fraction(len(rewards))
        earlier, old = self.visits.get(key, 0), self.mu.get(key, m)
        first = self.mu0.setdefault(key, m)
        alpha = Fraction(1, n) + Fraction(n - 2, n) * (1 - abs(m - old))
        mu = self.mu[key] = alpha * old + (1 - alpha) * m
        self.visits[key] = earlier + 1
        baseline, factor = self.low + mu * span, 1.0
        if earlier < self.warmup:
            baseline = sum(rewards) / len(rewards)
        elif self.soft:
            factor = float(1 - mu) ** self.soft
        elif self.mastered(key) and self.filter == "zero":
            factor = 0.0
        elif self.mastered(key) and self.filter == "group_mean":
            baseline = sum(rewards) / len(rewards)
        return baseline, factor, 1 + self.kl_gamma * max(0, first - old)


class RetainOracle:
    """`retain_grpo`. `counts` holds each prompt's S and N."""

    def __init__(self, reward_range=(0, 1)):
        self.low, self.high = map(Fraction, reward_range)
        self.counts, self.b = {}, None

    def scaled(self, reward):
        return (Fraction(reward) - self.low) / (self.high - self.low)

    def clipped(self, reward):
        return min(max(self.scaled(reward), Fraction(0)), Fraction(1))

    def step(self, rollouts):
        """Takes (key, reward) pairs. Returns advantage(key, reward, kl_penalty) for this step."""
        groups, faded = {}, {}
        for key, reward in rollouts:
            if is_valid(reward):
                groups.setdefault(key, []).append(self.clipped(reward))
        if groups:
            mean = sum(map(sum, groups.values())) / sum(map(len, groups.values()))
            self.b = mean if self.b is None else Fraction(4, 5) * self.b + Fraction(1, 5) * mean
        for key, rewards in groups.items():
            d = Fraction(31, 32) ** len(rewards)
            s, n = faded[key] = [each * d for each in self.counts.get(key, (0, 0))]
            self.counts[key] = (s + sum(rewards), n + len(rewards))
        b = self.b

        def advantage(key, reward, penalty=0):
            if not is_valid(reward):
                return 0.0
            (s, n), rewards = faded[key], groups[key]
            p = (s + sum(rewards) - self.clipped(reward) + b / 2) / (n + len(rewards) - 1 + Fraction(1, 2))
            settled = s * 32 / n if n > 32 else s
            divisor = max(min(p, 1 - Fraction(settled) / 24), Fraction(1, 4))
            return float((self.scaled(Fraction(reward) - Fraction(penalty)) - p) / divisor)

        return advantage
