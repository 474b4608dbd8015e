# edgespec_compute: the kernels alone, which know nothing of ggml. The tests also build it, with sanitizers and for ARM.
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

add_library(edgespec_compute STATIC src/isa/isa.cpp src/compute/pack.cpp src/compute/jobs.cpp src/compute/schedule.cpp)
target_include_directories(edgespec_compute PUBLIC src)
target_compile_features(edgespec_compute PUBLIC cxx_std_17)
target_link_libraries(edgespec_compute PUBLIC Threads::Threads)
# A multiply and an add that the compiler fused in one place and not in another would round differently.
target_compile_options(edgespec_compute PRIVATE -ffp-contract=off)
set_target_properties(edgespec_compute PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

function(add_isa name)
  target_sources(edgespec_compute PRIVATE src/isa/isa_${name}.cpp)
  set_source_files_properties(src/isa/isa_${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(EDGESPEC_ARCH STREQUAL "x86")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  add_isa(avx2 ${avx2})
  add_isa(avx512 ${avx2} ${avx512})
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(EDGESPEC_VNNI_AS_AVX512)
    # For tests on a CPU that has the same instruction, but only in AVX-512's encoding.
    add_isa(avx_vnni ${avx2} ${avx512})
  elseif(HAS_AVX_VNNI)
    add_isa(avx_vnni ${avx2} -mavxvnni)
    target_compile_definitions(edgespec_compute PRIVATE EDGESPEC_AVX_VNNI)
  endif()
else()
  add_isa(neon)
  add_isa(neon_dot -march=armv8.2-a+dotprod)
endif()
