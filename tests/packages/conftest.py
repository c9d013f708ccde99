# These need micromamba and debootstrap. scripts/test-package runs them.
collect_ignore = ["manylinux"]
