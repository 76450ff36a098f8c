"""What server and attacker both need: the wire format, errors, backbones, model files, datasets."""
