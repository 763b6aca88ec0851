"""Runs jobs on prefix trees of tokens. Other packages import only from here; `__init__.pyi` lists the names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
