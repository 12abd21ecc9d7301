"""Optimizers over a list of float64 arrays, which they update in place."""

import numpy as np


class _Optimizer:
    decoupled = False

    def __init__(self, params, lr, weight_decay=0, accumulate=1, clip_norm=None):
        self.params, self.lr, self.weight_decay = params, lr, weight_decay
        self.accumulate, self.clip_norm = accumulate, clip_norm
        self.pending, self.updates = [], 0

    def __call__(self, gradients):
        """Averages, then clips, then adds the weight decay."""
        self.pending.append(gradients)
        if len(self.pending) < self.accumulate:
            return
        means = [np.mean(calls, axis=0) for calls in zip(*self.pending, strict=True)]
        self.pending, self.updates = [], self.updates + 1
        norm = np.sqrt(sum(np.sum(g * g) for g in means))
        factor = self.clip_norm / norm if self.clip_norm and norm > self.clip_norm else 1
        for i, (p, g) in enumerate(zip(self.params, means, strict=True)):
            inside, outside = (0, 1) if self.decoupled else (1, 0)
            decay = self.weight_decay * p
            p -= self.lr * (self.direction(i, factor * g + inside * decay) + outside * decay)


class SGD(_Optimizer):
    """Dampening applies to the first step too."""

    def __init__(self, params, momentum=0, dampening=0, nesterov=False, **common):
        super().__init__(params, **common)
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        self.velocity = [0] * len(params)

    def direction(self, i, g):
        if not self.momentum:
            return g
        self.velocity[i] = self.momentum * self.velocity[i] + (1 - self.dampening) * g
        return g + self.momentum * self.velocity[i] if self.nesterov else self.velocity[i]


class Adam(_Optimizer):
    def __init__(self, params, beta_1=0.9, beta_2=0.999, epsilon=1e-8, **common):
        super().__init__(params, **common)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.m, self.v = [0] * len(params), [0] * len(params)

    def direction(self, i, g):
        self.m[i] = self.beta_1 * self.m[i] + (1 - self.beta_1) * g
        self.v[i] = self.beta_2 * self.v[i] + (1 - self.beta_2) * g * g
        mean = self.m[i] / (1 - self.beta_1**self.updates)
        return mean / (np.sqrt(self.v[i] / (1 - self.beta_2**self.updates)) + self.epsilon)


class AdamW(Adam):
    decoupled = True


class RMSProp(_Optimizer):
    """Epsilon is inside the root, unlike PyTorch's."""

    def __init__(self, params, rho=0.9, epsilon=1e-8, **common):
        super().__init__(params, **common)
        self.rho, self.epsilon, self.average = rho, epsilon, [0] * len(params)

    def direction(self, i, g):
        self.average[i] = self.rho * self.average[i] + (1 - self.rho) * g * g
        return g / np.sqrt(self.average[i] + self.epsilon)


class AdaGrad(_Optimizer):
    """Epsilon is inside the root, unlike PyTorch's."""

    def __init__(self, params, epsilon=1e-8, **common):
        super().__init__(params, **common)
        self.epsilon, self.history = epsilon, [0] * len(params)

    def direction(self, i, g):
        self.history[i] = self.history[i] + g * g
        return g / np.sqrt(self.history[i] + self.epsilon)
