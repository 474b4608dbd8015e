cmake_minimum_required(VERSION 3.18)
project(edgespec LANGUAGES CXX)

install(FILES models/catalog.json DESTINATION edgespec/store)

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|amd64)$")
  set(EDGESPEC_ARCH x86)
elseif(processor MATCHES "^(aarch64|arm64)$")
  set(EDGESPEC_ARCH arm)
endif()
if(NOT EDGESPEC_ARCH OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8 OR NOT CMAKE_SYSTEM_NAME MATCHES "^(Linux|Darwin)$")
  message(STATUS "No kernels for ${CMAKE_SYSTEM_NAME} on ${processor}: edgespec will use llama.cpp's")
  return()
endif()

add_subdirectory(edgespec/kernels)

set(plugin api backend codebooks drafting encoder_operations ggml_abi kv_positions memory operations program
           program_attention program_encoder rounded_cache states weights)
list(TRANSFORM plugin REPLACE ".+" "edgespec/kernels/src/ggml/\\0.cpp")
add_library(edgespec_kernels MODULE ${plugin})
target_link_libraries(edgespec_kernels PRIVATE edgespec_compute ${CMAKE_DL_LIBS})
set_target_properties(edgespec_kernels PROPERTIES CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
install(TARGETS edgespec_kernels LIBRARY DESTINATION edgespec/kernels)
