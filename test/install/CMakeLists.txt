# A user's project, built against an installed attnc.
cmake_minimum_required(VERSION 3.25)
project(user C)
find_package(attnc 0.1 REQUIRED)

foreach(library runtime runtime_static compiler)
  if(TARGET attnc::${library})
    add_executable(with_${library} head_size.c)
    target_link_libraries(with_${library} PRIVATE attnc::${library})
  endif()
endforeach()
