"""Runs exports on saved inputs, as a deployment would: `python run_exports.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np


def runner(path):
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))
    if path.suffix == ".litert":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return lambda **inputs: model.signatures["serving_default"](**inputs)


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*/export.*"):
        run, given, actions = runner(path), dict(np.load(path.with_name("inputs.npz"))), []
        state = {name: given.pop(name) for name in list(given) if name.startswith("state_")}
        for step in zip(*given.values(), strict=True):
            outputs = run(**dict(zip(given, step, strict=True)), **state)
            state = {name: outputs[name.replace("state_", "state_out_")] for name in state}
            actions.append(np.array(outputs["action"]))
        np.save(path.with_name(f"{path.suffix[1:]}.npy"), actions)
    assert "hookrl" not in sys.modules
