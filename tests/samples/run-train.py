history = []
for epoch in range(4):
    for group in opt.param_groups:
        group["lr"] = 0.25 / 2**epoch
    for x in loader:
        opt.zero_grad()
        model(x).sum().backward()
        opt.step()
        history.append(model.weight.item())
        tick()
