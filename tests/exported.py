"""Running each export format as its users would: (file, observations, outputs) -> actions."""

import ctypes
import subprocess

import numpy as np
import torch

STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O1"]


def compiled(path):
    library = path.with_suffix(".so")
    subprocess.run([*STRICT, "-shared", "-fPIC", path, "-o", library, "-lm"], check=True)
    act = ctypes.CDLL(library).torchkrl_act
    act.argtypes, act.restype = [np.ctypeslib.ndpointer(np.float64)] * 2, None
    return act


def run_c(path, observations, outputs):
    act, actions = compiled(path), np.empty((len(observations), outputs))
    for observation, action in zip(np.ascontiguousarray(observations), actions, strict=True):
        act(observation, action)
    return actions


def run_onnx(path, observations, outputs):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(["action"], {"observation": observations})[0]


def run_torch(path, observations, outputs):
    return torch.export.load(path).module()(torch.tensor(observations)).numpy()


RUNNERS = {"c": run_c, "onnx": run_onnx, "torch": run_torch}
SUFFIXES = {"c": "c", "onnx": "onnx", "torch": "pt2"}
