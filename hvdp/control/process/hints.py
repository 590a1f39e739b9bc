"""Remedies for errors that hvdp did not raise, which the launcher adds to its last line.

Each function returns the words to append, or nothing. A wrong hint is worse than none, so only
what Keras 2 is known to have had counts; a misspelt name does not.
"""

import importlib.util
import re
import sys
import traceback
from types import ModuleType

from hvdp.control.mpi import EXTRAS_ADVICE

_KERAS_2 = (
    " -- The script uses Keras 2's interface, which Keras 3 dropped. Install the extra "
    "hvdp[tf-keras], set TF_USE_LEGACY_KERAS=1, and take Keras from `tensorflow.keras`."
)

_DEBUGGER = (
    " -- A debugger was quit, or had no input. Under horovodrun, `breakpoint()` gets a prompt on "
    "any rank, unless you set PYTHONBREAKPOINT."
)

_WITHOUT_MPI = (
    " -- mpi4py is installed, but refused in ranks that MPI did not start. Start the script with "
    "`horovodrun --mpi`."
)
# How libraries put mpi4py's ImportError into words of their own.
_MISSES_MPI4PY = re.compile(
    r"(install|requires?|needs?|import|No module named) ['`]?mpi4py"
    r"|mpi4py\S* (is |was )?(not (installed|found|available)|missing|required|needed)",
    re.IGNORECASE,
)

_DROPPED_MODULE_NAMES = (
    "batch_get_value|batch_set_value|experimental|get_session|get_value|ImageDataGenerator|"
    "learning_phase|legacy|set_learning_phase|set_session|set_value"
)
_KERAS_MODULE = r"'(tensorflow\.)?keras(\.[\w.]+)?'"
# These messages can only come from Keras 3.
_ONLY_FROM_KERAS_3 = re.compile(
    rf"module {_KERAS_MODULE} has no attribute '({_DROPPED_MODULE_NAMES})'"
    rf"|cannot import name '({_DROPPED_MODULE_NAMES})' from {_KERAS_MODULE}"
    r"|No module named 'tensorflow\.keras\.(layers\.|optimizers\.)?experimental"
    r"|keyword argument '(experimental_run_tf_function|(experimental_aggregate|skip)_gradients\w*)'"
    r"|`keras\.optimizers\.legacy` is not supported in Keras 3"
    r"|is not available with Keras 3"
    r"|Keras 3 has no global variables"
    r"|`save_format` argument is deprecated in Keras 3"
    r"|must end in `\.(keras|weights\.h5)`"
    r"|Invalid filepath extension for saving"
)
# Other libraries could give these too. Some say nothing of Keras, so the traceback counts as well.
_LIKELY_FROM_KERAS_3 = re.compile(
    r"\.(compile|fit|predict)\((?s:.*) got an unexpected keyword argument "
    r"'(max_queue_size|sample_weight_mode|use_multiprocessing|workers)'"
    r"|ModelCheckpoint\.__init__\(\) got an unexpected keyword argument 'period'"
    r"|Argument(s|\(s\)) not recognized: \{'(lr|max_queue_size|use_multiprocessing|workers)'"
    r"|passed to BatchNormalization: \{'(fused|renorm|virtual_batch_size)'"
    r"|\.variables\(\).*[\s^~]*TypeError: 'list' object is not callable"
    r"|keras.*in set_value\n(?s:.*)'str' object has no attribute 'name'"
)
# By the name of the class under `keras`.
_DROPPED_ATTRIBUTES = {
    "Optimizer": "compute_gradients get_scaled_loss get_unscaled_gradients lr minimize",
    "Model": "evaluate_generator fit_generator predict_generator",
    "Layer": "input_shape output_shape",
    "Metric": "reset_states",
    "Variable": "initializer read_value ref",
}


def for_message(text: str) -> str:
    """From an error's message alone, which is all there is if the rank had not called init()."""
    if _MISSES_MPI4PY.search(text) and "--mpi" not in text and EXTRAS_ADVICE not in text:
        is_installed = "No module named" not in text and importlib.util.find_spec("mpi4py")
        return _WITHOUT_MPI if is_installed else f" -- {EXTRAS_ADVICE}."
    if text.strip() == "bdb.BdbQuit":
        return _DEBUGGER
    return _KERAS_2 if _ONLY_FROM_KERAS_3.search(text) else ""


def for_error(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error))
    if "`horovodrun --mpi`" in str(error.__cause__) and "--mpi" not in text:
        return _WITHOUT_MPI
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "ops"):
        return for_message(text)
    if keras.backend.backend() != "tensorflow":
        return for_message(text).removesuffix(_KERAS_2)  # it is no remedy on another backend
    trace = "".join(traceback.format_exception(error, chain=False))
    is_dropped = _LIKELY_FROM_KERAS_3.search(trace) or _lacks_attribute(error, text, keras)
    return _KERAS_2 if is_dropped else for_message(text)


def _lacks_attribute(error: BaseException, text: str, keras: ModuleType) -> bool:
    name = "".join(re.findall(r"' object has no attribute '(\w+)'", text)[-1:])
    bases = tuple(getattr(keras, k) for k, v in _DROPPED_ATTRIBUTES.items() if name in v.split())
    if (owner := getattr(error, "obj", None)) is not None:
        return isinstance(owner, bases)
    return bool(bases) and "in user code" in text  # a tf.function keeps only the error's text
