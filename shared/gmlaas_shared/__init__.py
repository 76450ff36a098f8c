"""What server and attacker both need: the wire format, errors, backbones, model files, datasets."""

import warnings

# PyG calls it on being imported, which a user can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.jit\.script` is", module=r"torch\.jit")
