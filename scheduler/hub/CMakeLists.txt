cistern_library(cistern_hub
  SOURCES blob_check.cc downloader.cc gguf_tags.cc header_download.cc http_session.cc hub_client.cc
          hub_model.cc hub_options.cc model_files.cc partial_blob.cc progress.cc repo_cache.cc
          resolve_model.cc
  DEPS cistern_model_spec CURL::libcurl OpenSSL::Crypto)
