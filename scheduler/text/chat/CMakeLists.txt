cistern_library(cistern_chat
  SOURCES chat_builder.cc chat_config.cc chat_encoder.cc chat_markers.cc chat_probe.cc
          chat_template.cc reasoning_switch.cc system_joiner.cc template_values.cc tool_adapter.cc
          tool_calls.cc
  DEPS cistern_jinja cistern_json)
