target_sources(cistern_model_spec PRIVATE
               catalog.cc other_layouts.cc pickle.cc safetensors.cc stored_tensor.cc torch_file.cc
               zip_archive.cc)
