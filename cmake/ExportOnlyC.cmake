# Hides every symbol but the C interface. Triton loads another LLVM into the same process.
function(attnc_export_only_c target)
  set(script ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script} LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${script})
endfunction()
