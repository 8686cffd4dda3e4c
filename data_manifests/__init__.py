"Dataset manifests and published results, installed as `vgosl.data_manifests`."
