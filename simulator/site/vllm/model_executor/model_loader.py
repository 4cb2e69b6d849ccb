class DummyModelLoader: ...


def register_model_loader(load_format):
    return lambda loader: loader
