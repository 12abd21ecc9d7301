"""A causal transformer that learns to repeat a sequence backwards.

python examples/transformer.py
"""

from kancil import autograd, layer, model, opt, tensor
from kancil.tensor import Tensor

WORDS, LENGTH, WIDTH = 10, 8, 32


class Block(layer.Layer):
    def __init__(self) -> None:
        self.attend = layer.Sequential(layer.LayerNorm(), layer.MultiHeadAttention(4, causal=True))
        self.mix = layer.Sequential(
            layer.LayerNorm(), layer.Linear(4 * WIDTH), layer.GELU(), layer.Linear(WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        return x + self.mix(x)


class Transformer(model.Model):
    def __init__(self) -> None:
        self.words, self.places = layer.Embedding(WORDS, WIDTH), layer.Embedding(2 * LENGTH, WIDTH)
        self.body = layer.Sequential(Block(), Block(), layer.LayerNorm(), layer.Linear(WORDS))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.words(tokens) + self.places(tensor.arange(tokens.shape[1])))

    def train_one_batch(self, tokens: Tensor) -> Tensor:
        logits = self.forward(autograd.cat([tokens, tokens[:, :0:-1]], 1))[:, LENGTH - 1 :]
        self.optimizer(
            loss := autograd.softmax_cross_entropy(logits.swapaxes(1, 2), tokens[:, ::-1])
        )
        return loss


net = Transformer()
net.set_optimizer(opt.AdamW(3e-3))
net.graph(True)
for _ in range(400):
    net(tensor.randint(WORDS, (32, LENGTH)))
tokens = tensor.randint(WORDS, (200, LENGTH))
for _ in range(LENGTH):
    tokens = autograd.cat([tokens, net.eval()(tokens)[:, -1:].argmax(2)], 1)
print(f"right: {(tokens == tokens[:, ::-1]).mean():.3f}")
