"""Random networks as source text, which runs on `kancil.autograd` and on the oracle alike."""

import math
import random

import numpy as np

from oracle.tape import Tape

SMOOTH = "sigmoid", "tanh", "swish", "gelu", "elu", "softplus", "mish", "softsign"
CURVES = [
    *(f"f.{name}({{a}})" for name in SMOOTH),
    *["f.relu({a})"] * 4,
    *("f.clip({a}, -0.5, 1.5)", "f.leakyrelu({a}, 0.1)", "f.hardswish({a})", "f.abs({a})"),
    *("{a} * f.sigmoid({a})", "0.5 - {a} * 1.5", "-{a}", "{a} / 3", "f.exp(f.tanh({a}))"),
    *("f.tanh({a}) ** 3", "(1 + {a} ** 2) ** -0.5"),
]
JOINS = [
    *("{a} + {b}", "{b} + {a}", "{a} + {b}", "f.relu({a} + {b})", "{a} - {b}", "{b} - {a}"),
    *("{a} * {b}", "{a} * f.sigmoid({b})", "f.gelu({b}) * {a}", "{a} / (2 + f.tanh({b}))"),
]
MOST_ELEMENTS = 60_000


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0]


class Network:
    """Grows by `statements`, each a kind and a seed. One that does not suit its input is left out.

    Names that start with x are arguments, w weights, s running statistics and h results.
    """

    def __init__(self, shape, statements):
        self.rng, self.tape = np.random.default_rng(0), Tape()
        self.leaves, self.lines, self.values = {}, [], {"f": self.tape}
        self.made = [self.leaf("x", shape)]
        for kind, seed in statements:
            self.random = random.Random(seed)
            self.pick = self.random.choice
            a = self.made[~self.pick([0] * 12 + [1, 2]) % len(self.made)]
            if math.prod(self.shape(a)) <= MOST_ELEMENTS and (text := KINDS[kind](self, a)):
                self.made.append(self.let(text))
        if not self.lines:
            self.made.append(self.let("x0 * 2"))

    def __repr__(self):
        return "\n".join([f"# { ({k: v.shape for k, v in self.leaves.items()}) }", *self.lines])

    def function(self, results):
        """From `f` and the leaves by name, to the `results` by name."""
        ending = f"return dict({', '.join(f'{name}={name}' for name in sorted(set(results)))})"
        lines, names = [f"def forward(f, {', '.join(self.leaves)}):", *self.lines, ending], {}
        exec("\n    ".join(lines), names)
        return names["forward"]

    def shape(self, name):
        return self.values[name].shape

    def leaf(self, kind, shape, scale=1.0, mean=0.0):
        alike = [k for k, v in self.leaves.items() if k[0] == "w" and v.shape == tuple(shape)]
        if kind == "w" and alike and self.random.random() < 0.15:
            return self.pick(alike)
        name = f"{kind}{len(self.leaves)}"
        self.leaves[name] = np.float32(mean + scale * self.rng.standard_normal(shape))
        self.values[name] = self.tape.leaf(self.leaves[name])
        return name

    def let(self, text):
        """Names the result, which is scaled down if it has grown."""
        name, y = f"h{len(self.lines)}", eval(text, self.values)
        self.values[name] = y
        self.lines.append(f"{name} = {text}")
        size = np.sqrt(np.mean(y.value**2))
        return self.let(f"{name} / {size:.0f}") if size > 4 else name

    def axis(self, a, first=0):
        return self.random.randrange(first, len(self.shape(a)))

    def some_axes(self, a):
        rank = len(self.shape(a))
        usual = [range(2, rank), [0, *range(2, rank)], [rank - 1]]
        return tuple(self.pick([*usual, {self.axis(a), self.axis(a)}])) or (0,)

    def bias(self, width):
        return self.leaf("w", (width,), 0.3) if self.pick([True, False]) else None

    def partner(self, a):
        """An earlier result or a new leaf that broadcasts to `a`."""
        shape, axes = self.shape(a), self.some_axes(a)
        earlier = [
            b
            for b in self.made
            if len(self.shape(b)) <= len(shape)
            and all(m in (1, n) for m, n in zip(self.shape(b)[::-1], shape[::-1], strict=False))
        ]
        if earlier and self.random.random() < 0.6:
            return self.pick(earlier)
        thin = [1 if i in axes else n for i, n in enumerate(shape)]
        return self.leaf(self.pick("wwx"), self.pick([thin, thin, shape, shape[-1:], [1]]))

    def curve(self, a):
        return self.pick(CURVES).format(a=a)

    def join(self, a, b=None):
        return self.pick(JOINS).format(a=a, b=b or self.partner(a))

    def assign(self, a):
        """In place, which must not reach the views of `a`, nor what `a` is a view of."""
        if a not in self.leaves:
            self.lines.append(f"{a} {self.pick('+-*')}= f.tanh({self.partner(a)})")
            exec(self.lines[-1], self.values)

    def total(self, a):
        """Mostly given back to its source, as a gate or a centre is."""
        sums = f"f.reduce_{self.pick(['sum', 'mean'])}({a}, {self.some_axes(a)})"
        return sums if self.random.random() < 0.2 else self.join(a, self.let(sums))

    def transpose(self, a):
        axes = list(range(len(self.shape(a))))
        usual = [[0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]]]
        return f"{a}.transpose({self.pick([*usual, self.random.sample(axes, len(axes))])})"

    def reshape(self, a):
        shape, i = list(self.shape(a)), self.axis(a)
        if len(shape) > 2 and (len(shape) == 5 or self.pick([True, False])):
            i = min(i, len(shape) - 2)
            shape[i : i + 2] = [shape[i] * shape[i + 1]]
        else:
            shape[i : i + 1] = (part := self.pick(divisors(shape[i]))), shape[i] // part
        return f"{a}.reshape({shape})"

    def slice(self, a):
        i = self.axis(a)
        n = self.shape(a)[i]
        keys = [f"{n // 2}:", f":{(n + 1) // 2}", f"{min(1, n - 1)}:", "::2", "::-1", "-1:"]
        return f"{a}[{':, ' * i}{self.pick(keys)}]"

    def split(self, a):
        """Into equal parts, of which a third goes unused."""
        i = self.pick([1, len(self.shape(a)) - 1, self.axis(a)])
        n = self.shape(a)[i]
        if n < 2:
            return None
        part = n // self.pick([2, min(n, 3)])
        parts = [part, part, *[n - 2 * part] * (n > 2 * part)]
        name = f"parts{len(self.lines)}"
        self.lines.append(f"{name} = f.split({a}, {i}, {parts})")
        exec(self.lines[-1], self.values)
        left, right = self.let(f"{name}[0]"), self.let(f"{name}[1]")
        self.made.append(right)
        return self.pick([self.join(left, right), f"f.cat([{right}, {self.curve(left)}], {i})"])

    def cat(self, a):
        i = self.pick([1, self.axis(a)])
        rest = {b: (*self.shape(b)[:i], *self.shape(b)[i + 1 :]) for b in self.made}
        fits = [b for b in rest if rest[b] == rest[a] and len(self.shape(b)) == len(rest[a]) + 1]
        parts = [a, self.pick(fits), *[self.curve(a)] * self.pick([0, 0, 1])]
        return f"f.cat([{', '.join(self.random.sample(parts, len(parts)))}], {i})"

    def norm(self, a, kind=None):
        shape = self.shape(a)
        kind = kind or self.pick(
            ["batch", "batch", "frozen", "layer", "layer", "instance", "group"]
        )
        axis = self.pick([-1, -1, self.axis(a, 1)])
        own = shape[axis:] if kind == "layer" else shape[1:2]
        area = math.prod(shape[2:])
        if {"batch": shape[0] * area, "instance": area, "group": area}.get(kind, 2) < 2:
            return None
        affine = f"{self.leaf('w', own, 0.3, 1)}, {self.leaf('w', own, 0.3)}"
        if kind in ("batch", "frozen"):
            running = f"{self.leaf('s', own, 0.3)}, {self.leaf('s', own, 0.1, 1)}"
            return f"f.batch_norm({a}, {affine}, {running}{', frozen=True' * (kind == 'frozen')})"
        return {
            "layer": f"f.layer_norm({a}, {affine}, axis={axis})",
            "instance": f"f.instance_norm({a}, {affine})",
            "group": f"f.group_norm({a}, {self.pick(divisors(shape[1]))}, {affine})",
        }[kind]

    def linear(self, a):
        depth = self.shape(a)[-1]
        width = self.pick([depth, depth, 5, 16, 48, 70])
        if width * (depth + math.prod(self.shape(a)[:-1])) > 2 * MOST_ELEMENTS:
            return None
        form = self.pick(["{}", "{}", "{}", "{}.transpose((1, 0))", "f.tanh({})"])
        w = self.leaf("w", (width, depth) if "transpose" in form else (depth, width), depth**-0.5)
        product = f"{a} @ {form.format(w)}"
        return f"{product} + {bias}" if (bias := self.bias(width)) else product

    def attention(self, a):
        """Built in or written out, and with heads if there is room for their axis."""
        *lead, tokens, width = self.shape(a)
        if math.prod(lead) * tokens**2 > MOST_ELEMENTS or width > 100:
            return None
        order = [*range(len(lead)), len(lead) + 1, len(lead)]
        if heads := len(lead) == 1 and self.pick(divisors(width)[:3]):
            qkv = self.let(f"{a} @ {self.leaf('w', (width, 3 * width), width**-0.5)}")
            shape = *lead, tokens, 3, heads, width // heads
            qkv = self.let(f"{qkv}.reshape({shape}).transpose((2, 0, 3, 1, 4))")
            shape, order = self.shape(qkv)[1:], [0, 1, 3, 2]
            q, k, v = (self.let(f"{qkv}[{i}:{i + 1}].reshape({shape})") for i in range(3))
        else:
            q, k, v = a, self.let(self.curve(a)), a
        scores = self.let(f"{q} @ {k}.transpose({order}) * {self.shape(q)[-1] ** -0.5:.2}")
        mask = self.partner(scores) if self.pick([True, False]) else None
        y = f"f.softmax({scores}{f' + {mask}' * bool(mask)}, {len(order) - 1}) @ {v}"
        if self.random.random() < 0.3:
            y = f"f.attention({q}, {k}, {v}, mask={mask}, causal={self.pick([True, False])})"
        return f"({y}).transpose((0, 2, 1, 3)).reshape({self.shape(a)})" if heads else y

    def conv(self, a, kind=None):
        _, channels, *sides = self.shape(a)
        if not sides or channels > 100:
            return None
        kind = kind or self.pick(["point", "point", "dense", "dense", "depthwise", "transposed"])
        group = channels if kind == "depthwise" else 1
        width = channels if group > 1 else self.pick([channels, channels, 6, 16, 32])
        taps = 1 if kind == "point" else self.pick([3, 3, 5 if len(sides) < 3 else 3])
        if math.prod(self.shape(a)) * taps ** len(sides) > 10 * MOST_ELEMENTS:
            return None
        filters = (channels, width) if kind == "transposed" else (width, channels // group)
        scale = (channels // group * taps ** len(sides)) ** -0.5
        w = self.leaf("w", (*filters, *[taps] * len(sides)), scale)
        window = f"stride={self.pick([1, 1, 1, 2])}, padding={taps // 2}, group={group}"
        name = "conv_transpose" if kind == "transposed" else "conv"
        return f"f.{name}({a}, {w}, {self.bias(width)}, {window})"

    def pool(self, a):
        window = self.pick(["3, stride=1, padding=1", "3, stride=2, padding=1", "2, padding=1"])
        pools = f"max_pool({a}, {window})", f"avg_pool({a}, {window})", f"globalaveragepool({a})"
        return len(self.shape(a)) > 2 and f"f.{self.pick([*pools[:2], *pools])}"

    def then(self, a, *steps):
        """Each step that suits its input."""
        for step, *kind in steps:
            if text := step(a, *kind):
                self.made.append(a := self.let(text))
        return a

    def excited(self, a):
        """EfficientNet's block, whose long runs of fusable ops chance would seldom make."""
        norm = (self.norm, "batch"), (self.curve,)
        wide = self.then(a, (self.conv, "point"), *norm, (self.conv, "depthwise"), *norm)
        mean = self.let(f"f.reduce_mean({wide}, {tuple(range(2, len(self.shape(a)))) or (0,)})")
        gated = self.let(f"{wide} * f.sigmoid({self.let(self.curve(mean))})")
        return self.join(self.then(gated, (self.conv, "point"), norm[0]))

    def perceptron(self, a):
        """A transformer's, or with the channels moved last, ConvNeXt's."""
        return self.join(
            self.then(a, (self.norm, "layer"), (self.linear,), (self.curve,), (self.linear,))
        )


KINDS = {
    name: getattr(Network, name)
    for name in (
        *("curve", "join", "assign", "total", "transpose", "reshape", "slice", "split", "cat"),
        *("norm", "linear", "attention", "conv", "pool", "excited", "perceptron"),
    )
}
