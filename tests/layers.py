from garner_ray.stages.inputs.layers.own_values import model_columns
from garner_ray.stages.inputs.layers.vector_files import features_of


def read_features(layer, bounds):
    """A layer's shapes, and its columns as the model gets them."""
    features = features_of(layer, bounds)
    return features.shapes, model_columns(features.columns, layer.file)
