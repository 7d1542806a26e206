"""The speed-accuracy tradeoff: each head on each backbone, in float32 and int8."""
