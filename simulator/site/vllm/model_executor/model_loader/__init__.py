load_formats = {"dummy"}


class DummyModelLoader: ...


def register_model_loader(load_format):
    load_formats.add(load_format)
    return lambda loader: loader
