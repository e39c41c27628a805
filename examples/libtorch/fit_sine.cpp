// Fits a sine with libtorch, eagerly and then in a bide::Scope.
#include <bide/bide.h>
#include <torch/cuda.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <iostream>

namespace {

float fit(torch::Device device) {
  torch::manual_seed(0);
  torch::Tensor x = torch::linspace(-3, 3, 256, device).unsqueeze(1);
  auto parameter = [&](torch::IntArrayRef sizes) { return (0.3 * torch::randn(sizes, device)).requires_grad_(); };
  std::vector<torch::Tensor> weights{parameter({1, 32}), parameter({32}), parameter({32, 1})};
  torch::optim::Adam optimizer(weights, 0.02);
  torch::Tensor loss;
  for (int step = 0; step < 100; ++step) {
    loss = torch::mse_loss(torch::tanh(x.mm(weights[0]) + weights[1]).mm(weights[2]), x.sin());
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  return loss.item<float>();
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape)
  torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  std::cout << "eager loss " << fit(device) << '\n';
  bide::Scope scope;
  std::cout << "bide loss " << fit(device) << '\n';
  std::cout << bide::metrics()["recorded_ops"] << " ops, " << bide::metrics()["kernel_launches"] << " kernels\n";
}
