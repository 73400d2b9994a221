# The launcher around the compiled Triton kernels and, where TensorRT's headers are found, the plugins.
#
#   cmake -S . -B build && cmake --build build      compiles the kernels with Triton first
#   -DREID_KERNELS=BUNDLE/kernels                   takes them from a bundle, and needs no Python
#   -DREID_ARCHITECTURES="87;89"                    compiles for other chips
cmake_minimum_required(VERSION 3.19)
project(reid_fast LANGUAGES CXX)

set(REID_KERNELS "" CACHE PATH "Kernels that are already compiled")
set(REID_ARCHITECTURES "" CACHE STRING "Chips to compile for; empty means Orin, H100 and Thor")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)

set(images "${REID_KERNELS}")
if(NOT images)
  set(images "${CMAKE_BINARY_DIR}/images")
  # The active environment's Python, else that of the .venv which make creates, else the one on the PATH.
  set(python_folders "${CMAKE_SOURCE_DIR}/.venv/bin")
  if(NOT "$ENV{VIRTUAL_ENV}" STREQUAL "")
    list(PREPEND python_folders "$ENV{VIRTUAL_ENV}/bin")
  endif()
  find_program(REID_PYTHON NAMES python3 HINTS ${python_folders} REQUIRED)
  execute_process(
    COMMAND "${REID_PYTHON}" -m reid_fast.kernels.aot "${images}" ${REID_ARCHITECTURES}
    WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}"
    RESULT_VARIABLE failed)
  if(failed)
    set(tried "${REID_PYTHON}")
    unset(REID_PYTHON CACHE) # so that the next try looks again, after an environment has been made or activated
    message(FATAL_ERROR "${tried} could not compile the kernels. Set REID_PYTHON to a Python with "
                        "reid-fast's train extra, or REID_KERNELS to a bundle's kernels folder.")
  endif()
  file(GLOB sources "${CMAKE_SOURCE_DIR}/reid_fast/kernels/*.py")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
endif()
include(kernels/embed.cmake)
embed_images("${images}" "${CMAKE_BINARY_DIR}/images.inc")

add_library(launcher OBJECT kernels/launcher.cpp)
target_include_directories(launcher PRIVATE "${CMAKE_BINARY_DIR}")
target_link_libraries(launcher PUBLIC ${CMAKE_DL_LIBS})
add_library(reid_launcher SHARED)
target_link_libraries(reid_launcher PRIVATE launcher)

find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ENV TENSORRT_INCLUDE_DIR)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ENV CUDA_INCLUDE_DIR PATHS /usr/local/cuda/include)
if(TENSORRT_INCLUDE_DIR AND CUDA_INCLUDE_DIR)
  add_library(reid_plugins SHARED kernels/plugins.cpp)
  target_include_directories(reid_plugins SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")
  target_link_libraries(reid_plugins PRIVATE launcher)
else()
  message(STATUS "TensorRT's or CUDA's headers were not found, so only the launcher is built")
endif()
