"""The names under which transformers knows foveal."""

NAME = "foveal"

# transformers tells from a name alone what an implementation can do. With "flash" in it, it passes offsets and no mask,
# and with a 2 after that, block tables too. Users never give this name: foveal shows it only to code that asks so.
FLASH_NAME = "foveal_flash_2"
