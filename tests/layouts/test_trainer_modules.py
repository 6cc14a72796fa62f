"""The list of trainer modules, which is spelled out because its order matters."""

import pkgutil

from ckptd.layouts import trainers


def test_every_module_in_the_folder_is_listed_once():
    in_folder = [module.name for module in pkgutil.iter_modules(trainers.__path__)]
    assert sorted(trainers.MODULES) == sorted(in_folder)
