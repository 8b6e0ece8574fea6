target_sources(cistern_model_spec PRIVATE
               accounting_layout.cc bands.cc cpu_needs.cc cuda_needs.cc device_needs.cc worker_memory.cc)
