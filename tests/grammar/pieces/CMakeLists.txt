if(TARGET xgrammar)
  cistern_test_program(grammar_walker SOURCES grammar_walker.cc DEPS cistern_grammar_pieces xgrammar)
  cistern_use_headers(grammar_walker cistern_headers)
endif()
