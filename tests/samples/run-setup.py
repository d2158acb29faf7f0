model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
opt = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
loader = DataLoader(torch.tensor([[1.0], [0.5], [-1.0], [2.0]]))
