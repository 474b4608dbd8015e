cmake_minimum_required(VERSION 3.18)
project(driver LANGUAGES CXX)

add_subdirectory(../../edgespec/kernels kernels)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE edgespec_compute)
if(EDGESPEC_VNNI_AS_AVX512)
  target_compile_definitions(driver PRIVATE EDGESPEC_VNNI_AS_AVX512)
endif()
