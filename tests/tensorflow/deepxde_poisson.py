"""Solves -u'' = pi^2 sin(pi x) with DeepXDE, which finds Horovod by itself under Open MPI."""

import hashlib
import json

import deepxde as dde
import numpy as np
from deepxde.backend import tf


def residual(x, u):
    return -dde.grad.hessian(u, x) - np.pi**2 * tf.sin(np.pi * x)


def solution(x):
    return np.sin(np.pi * x)


dde.config.set_random_seed(dde.config.rank)
interval = dde.geometry.Interval(-1, 1)
ends = dde.icbc.DirichletBC(interval, solution, lambda _, on_boundary: on_boundary)
data = dde.data.PDE(interval, residual, ends, 32, 2, train_distribution="pseudo")
model = dde.Model(data, dde.nn.FNN([1, 32, 32, 1], "tanh", "Glorot uniform"))
model.compile("adam", lr=0.005)
model.train(iterations=400)

points = interval.uniform_points(100)
predicted = model.predict(points)
result = {
    "size": dde.config.world_size,
    "points": hashlib.sha256(data.train_x.tobytes()).hexdigest(),
    "prediction": hashlib.sha256(predicted.tobytes()).hexdigest(),
    "error": float(dde.metrics.l2_relative_error(solution(points), predicted)),
}
print("result", json.dumps(result))
