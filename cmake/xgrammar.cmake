# XGrammar, which no distribution packages. Its makers publish its source as a Python package, so pip
# fetches it, from whichever index pip is set to use.

set(CISTERN_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "XGrammar's source package, to build without fetching it")

set(xgrammar_version 0.2.9)
set(xgrammar_sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
set(xgrammar_downloads ${PROJECT_BINARY_DIR}/xgrammar)
set(xgrammar_source ${xgrammar_downloads}/xgrammar-${xgrammar_version})

function(download_xgrammar)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  file(WRITE ${xgrammar_downloads}/requirements.txt
       "xgrammar==${xgrammar_version} --hash=sha256:${xgrammar_sha256}\n")
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -m pip download --quiet --no-deps --no-binary xgrammar
            --requirement requirements.txt
    WORKING_DIRECTORY ${xgrammar_downloads} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not fetch xgrammar ${xgrammar_version}. To build without it, pass "
                        "-DCISTERN_XGRAMMAR_ARCHIVE=/path/to/xgrammar-${xgrammar_version}.tar.gz")
  endif()
endfunction()

# Replaces the one place where a file of its source has `old`.
function(patch_xgrammar file old new)
  file(READ ${xgrammar_source}/cpp/${file} text)
  string(FIND "${text}" "${old}" first)
  string(FIND "${text}" "${old}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "xgrammar's ${file} does not have this exactly once: ${old}")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  file(WRITE ${xgrammar_source}/cpp/${file} "${text}")
endfunction()

function(insert_in_xgrammar file anchor statement)
  patch_xgrammar(${file} "${anchor}" "${anchor} ${statement}")
endfunction()

function(unpack_xgrammar archive)
  file(SHA256 ${archive} sha256)
  if(NOT sha256 STREQUAL xgrammar_sha256)
    message(FATAL_ERROR "${archive} is not the source package of xgrammar ${xgrammar_version}")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${xgrammar_downloads})

  # Its long loops call a hook, so that a slow mask can be paused or given up.
  insert_in_xgrammar(earley_parser.h "namespace xgrammar {" "inline void (*checkpoint)() = [] {};")
  insert_in_xgrammar(earley_parser.cc "bool debug_print, bool marker_present) {" "checkpoint();")
  insert_in_xgrammar(earley_parser.cc "::Predict(\n    const ParserState& state, bool debug_print\n) {"
                     "checkpoint();")
  insert_in_xgrammar(grammar_compiler.cc "bool definite_accept_since_second_char = true;" "checkpoint();")

  # No text has the byte 0xFF. A token that is given that byte then matches only by its id.
  insert_in_xgrammar(earley_parser.cc "bool EarleyParser::Advance(const uint8_t ch, bool debug_print) {"
                     "checkpoint(); if (ch == 0xFF) return false;")
  insert_in_xgrammar(grammar_compiler.cc "GetFirstCharacterMask(first_character_mask);"
                     "first_character_mask.reset(0xFF);")

  # A rule named `counted...` is one character in any spelling, and is counted as fast as a class is.
  patch_xgrammar(compiled_grammar.cc
    "body.type != Grammar::Impl::GrammarExprType::kCharacterClass || !rule_fsm" "!rule_fsm")
  insert_in_xgrammar(grammar_functor.cc "counted_repetition_ = counted;"
    [[counted_repetition_ = counted = counted || (follow_byte_ && !HasLazyRules() &&
        repeated_expr.type == GrammarExprType::kRuleRef &&
        base_grammar_->GetRule(repeated_expr[0]).name.rfind("counted", 0) == 0);]])
  insert_in_xgrammar(grammar_functor.cc [[cur_rule_name + "_repeat",]]
    [[repeated_expr.type == GrammarExprType::kRuleRef ?
        VisitExpr(base_grammar_->GetRule(repeated_expr[0]).body_expr_id) :]])

  # It rules out a token with its prefixes, and took any substring for one.
  patch_xgrammar(tokenizer_info.cc "token.find(prefix_stack.top().first)"
                 "token.rfind(prefix_stack.top().first, 0)")

  # Between masks, each choice would keep scratch space of up to 10 bytes for each token.
  insert_in_xgrammar(grammar_matcher.cc "tmp_rejected_indices_, can_reach_end, false\n  );"
    "std::vector<int32_t>().swap(tmp_rejected_indices_);
     std::vector<int32_t>().swap(tmp_rejected_indices_delta_);")

  # A grammar that another process has optimised is taken as it is.
  patch_xgrammar(grammar_compiler.cc "GrammarOptimizer::Apply(grammar_unoptimized)"
    "grammar_unoptimized->optimized ? grammar_unoptimized : GrammarOptimizer::Apply(grammar_unoptimized)")
endfunction()

# An edit to this file may have changed the patches.
file(SHA256 ${CMAKE_CURRENT_LIST_FILE} xgrammar_recipe)
if(NOT EXISTS ${xgrammar_source}/${xgrammar_recipe})
  file(REMOVE_RECURSE ${xgrammar_source})
  if(CISTERN_XGRAMMAR_ARCHIVE)
    unpack_xgrammar(${CISTERN_XGRAMMAR_ARCHIVE})
  else()
    if(NOT EXISTS ${xgrammar_source}.tar.gz)
      download_xgrammar()
    endif()
    unpack_xgrammar(${xgrammar_source}.tar.gz)
  endif()
  file(TOUCH ${xgrammar_source}/${xgrammar_recipe})
endif()

# Its own CMake files force -Werror and link-time optimisation, so they are not used.
add_library(xgrammar STATIC)
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_source}/include ${xgrammar_source}/cpp
                           ${xgrammar_source}/3rdparty/picojson ${xgrammar_source}/3rdparty/dlpack/include)
target_compile_definitions(xgrammar PUBLIC XGRAMMAR_ENABLE_CPPTRACE=0)
target_compile_options(xgrammar PRIVATE -w)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)

# Compiles several of its files as one, so that their headers are compiled only once.
function(add_xgrammar_unit name optimization)
  list(TRANSFORM ARGN REPLACE "(.+)" "${xgrammar_source}/cpp/\\1.cc" OUTPUT_VARIABLE patterns)
  file(GLOB sources ${patterns})
  list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n")
  string(JOIN "" includes ${sources})
  file(CONFIGURE OUTPUT ${xgrammar_downloads}/${name}.cc CONTENT "${includes}" @ONLY)
  target_sources(xgrammar PRIVATE ${xgrammar_downloads}/${name}.cc)
  set_source_files_properties(${xgrammar_downloads}/${name}.cc PROPERTIES COMPILE_OPTIONS ${optimization})
endfunction()

# The linker keeps the first copy of a template that it meets, so the best optimised comes first.
add_xgrammar_unit(matching -O2 earley_parser grammar_matcher grammar_compiler compiled_grammar)
add_xgrammar_unit(automata -O1 fsm fsm_builder grammar_functor grammar_builder suffix_automata
                  tokenizer_info)
add_xgrammar_unit(parsing -O1 grammar grammar_parser grammar_printer regex_converter structural_tag
                  config support/*)
add_xgrammar_unit(schemas -O1 json_schema_converter)
add_xgrammar_unit(seldom_used -Og lark_converter testing converter_ext/*)
