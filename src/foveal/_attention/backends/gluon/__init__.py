"""Building blocks of warp-specialised Gluon kernels. Nothing here assumes an MMA instruction or its layouts."""
