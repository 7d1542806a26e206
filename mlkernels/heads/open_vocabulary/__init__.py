"""Classes as text vectors, on the image-text alignment of SigLIP."""
