"""A training step written by hand with `handles`: no layers, backward() or optimizer.

    python examples/by_hand.py

The network is a convolution, batch norm and max pooling, then a convolution that covers the whole
map and so acts as a dense layer.
"""

import numpy as np

from kancil import autograd, data, handles, tensor
from kancil.tensor import Tensor

BATCH, EPOCHS, WIDTH, RATE = 32, 15, 32, 0.05


class Network:
    def __init__(self, rng: np.random.Generator) -> None:
        self.W1 = tensor.from_numpy(rng.normal(0, 0.3, (WIDTH, 1, 3, 3)))
        self.no_bias = tensor.zeros((WIDTH,))
        self.scale, self.bias = tensor.ones((WIDTH,)), tensor.zeros((WIDTH,))
        self.running = tensor.zeros((WIDTH,)), tensor.ones((WIDTH,))
        self.W2 = tensor.from_numpy(rng.normal(0, 0.01, (10, WIDTH, 4, 4)))
        self.b2 = tensor.zeros((10,))

        # A handle takes the batch size from each call, so these serve for prediction too.
        x, full, half = (Tensor((BATCH, *s)) for s in [(1, 8, 8), (WIDTH, 8, 8), (WIDTH, 4, 4)])
        self.conv1 = handles.ConvHandle(x, (3, 3), (1, 1), (1, 1), 1, WIDTH, False, 1)
        self.norm = handles.BatchNormHandle(0.1, full)
        self.pool = handles.PoolingHandle(full, (2, 2), (2, 2), (0, 0), True)
        self.conv2 = handles.ConvHandle(half, (4, 4), (1, 1), (0, 0), WIDTH, 10, True, 1)

    def train(self, x: Tensor, one_hot: Tensor) -> None:
        a = handles.CpuConvForward(x, self.W1, self.no_bias, self.conv1)
        b, mean, variance = handles.CpuBatchNormForwardTraining(
            self.norm, a, self.scale, self.bias, *self.running
        )
        c = handles.CpuPoolingForward(self.pool, b)
        logits = handles.CpuConvForward(c, self.W2, self.b2, self.conv2)

        # The gradient of the mean softmax cross-entropy.
        probabilities = autograd.softmax(logits.reshape(one_hot.shape))
        dlogits = ((probabilities - one_hot) / BATCH).reshape(logits.shape)

        dW2 = handles.CpuConvBackwardW(dlogits, c, self.W2, self.conv2)
        db2 = handles.CpuConvBackwardb(dlogits, self.b2, self.conv2)
        dc = handles.CpuConvBackwardx(dlogits, self.W2, c, self.conv2)
        db = handles.CpuPoolingBackward(self.pool, dc, b, c)
        da, dscale, dbias = handles.CpuBatchNormBackwardx(
            self.norm, b, db, a, self.scale, self.bias, mean, variance
        )
        dW1 = handles.CpuConvBackwardW(da, x, self.W1, self.conv1)

        self.W1 -= RATE * dW1
        self.scale -= RATE * dscale
        self.bias -= RATE * dbias
        self.W2 -= RATE * dW2
        self.b2 -= RATE * db2

    def accuracy(self, digits: data.ArrayDataset) -> float:
        x = tensor.from_numpy(digits.images / 16)
        a = handles.CpuConvForward(x, self.W1, self.no_bias, self.conv1)
        b = handles.CpuBatchNormForwardInference(self.norm, a, self.scale, self.bias, *self.running)
        c = handles.CpuPoolingForward(self.pool, b)
        logits = tensor.to_numpy(handles.CpuConvForward(c, self.W2, self.b2, self.conv2))
        return np.mean(logits.argmax(1).ravel() == digits.labels)


def main() -> None:
    train, held_out = data.load_digits()
    net = Network(np.random.default_rng(0))
    print(f"accuracy before: {net.accuracy(held_out):.3f}")
    batches = data.Batches(train, BATCH, train=True, drop_last=True, std=16)
    for _ in range(EPOCHS):
        for images, labels in batches:
            net.train(tensor.from_numpy(images), tensor.from_numpy(np.eye(10)[labels]))
    print(f"accuracy after: {net.accuracy(held_out):.3f}")


if __name__ == "__main__":
    main()
