"""The suffixes of image files, in lowercase."""

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})

IMAGE_SUFFIXES = HEIF_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx"),
    *(".png", ".apng", ".avif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".tga", ".qoi"),
    *(".pbm", ".pgm", ".pnm", ".ppm"),
}

# Images that are reported instead of decoded. Pillow opens some camera raw files as TIFF, but
# returns their thumbnail or undeveloped sensor data.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {
        *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".gpr", ".iiq", ".kdc"),
        *(".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf"),
        *(".srw", ".x3f", ".jxl", ".jxr", ".exr", ".hdr", ".psd", ".psb", ".xcf", ".svg", ".dcm"),
    }
)
