"""Grad-CAM: the part of a photo that made a pretrained classifier choose its class.

python examples/grad_cam.py PHOTO OUT.png [WEIGHTS]
"""

import sys

import numpy as np
from PIL import Image

from kancil import autograd, layer, models, tensor

photo, out, *weights = sys.argv[1:]
net = models.create("resnet18", pretrained=weights[0] if weights else True).eval()
x = tensor.from_numpy(net.preprocess(photo))
with autograd.enable_grad():
    maps = net.forward_features(x)
    logits = net.forward_head(maps)
    (slopes,) = autograd.grad(logits.max(), [maps])
heat = (slopes.mean((2, 3), keepdims=True) * maps).sum(1, keepdims=True).clip(0)
heat = layer.Upsample(size=x.shape[2:], mode="linear")(heat / heat.max())
lit = ((x - x.min()) / (x.max() - x.min()) * (0.2 + 0.8 * heat)).squeeze(0).permute(1, 2, 0)
Image.fromarray((255 * lit.numpy()).astype(np.uint8)).save(out)
print(f"class: {logits.argmax().item()}")
